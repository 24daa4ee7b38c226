"""The record's JSON Schema. `python -m orchestrator.results.schema > schemas/record.schema.json` publishes it."""

import json
from typing import Any

from workload.contract.record import SCHEMA_VERSION, Record


def record_schema() -> dict[str, Any]:
    schema = Record.model_json_schema()
    schema["properties"]["schema_version"] = {"const": SCHEMA_VERSION, "description": "The format's version."}
    schema["required"] = ["schema_version", *schema["required"], "status", "environment", "measurements"]
    about = "The result of one run. Fields are only ever added, so ignore those that you do not know."
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return dialect | schema | {"title": "gpubench result record", "description": about}


if __name__ == "__main__":
    print(json.dumps(record_schema(), indent=2))
