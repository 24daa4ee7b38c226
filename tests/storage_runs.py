"""Puts many cases of the storage benchmarks in one run, and tells their results apart afterwards."""

import json

ONCE = {"num_save_calls": 1, "num_load_calls": 1}
SMALL_MODEL = {"name": "checkpoint", "width": 16, **ONCE}
# About 1.3 MB a rank.
SMALL_SHARDS = {"name": "checkpoint", "model": "llama3-8b", "scale": 0.0001, **ONCE}


def spec_file(commands, cases, **spec):
    path = commands.folder / f"spec-{len(list(commands.folder.glob('spec-*')))}.json"
    path.write_text(json.dumps(spec | {"benchmarks": list(cases.values())}))
    return path


def failures(record, cases):
    """By the names of the cases that failed."""
    outcomes = zip(cases, record["benchmarks"], strict=True)
    return {name: outcome["failure"] for name, outcome in outcomes if outcome["failure"]}


def absence(record, metric, **params):
    (found,) = (
        each for each in record["absent"] if metric in each["metrics"] and params.items() <= each["params"].items()
    )
    return found["reason"]
