"""Reports a save or a load in the same way for every storage benchmark."""

from collections.abc import Iterable
from typing import Any

from workload.contract.record import Measurement, Params
from workload.runtime.clock import Timing
from workload.runtime.harness import Harness
from workload.storage.files import Filesystem, quality


def saves(harness: Harness, params: Params, timing: Timing, own_bytes: int) -> list[Measurement]:
    reasons = harness.gather(Filesystem.of(harness.workplace.folder).why_not_durable)
    return _measurements(harness, "save", params, timing, own_bytes, quality("durable", reasons))


def loads(
    harness: Harness, params: Params, timing: Timing, own_bytes: int, why_not_cold: Iterable[str | None]
) -> list[Measurement]:
    reasons = harness.gather(next(filter(None, why_not_cold), None))
    return _measurements(harness, "load", params, timing, own_bytes, quality("cold", reasons))


def _measurements(
    harness: Harness, verb: str, params: Params, timing: Timing, own_bytes: int, qualities: dict[str, Any]
) -> list[Measurement]:
    workplace, stored = harness.workplace, sum(harness.gather(own_bytes))
    storage = Filesystem.of(workplace.folder).describe(workplace.storage or "each node's scratch disk")
    details = {"stored_bytes": stored, "storage": storage, **qualities}
    return [
        harness.time(f"{verb}_time", params, timing, **details),
        harness.rate(f"{verb}_throughput", params, timing, stored, **details),
    ]
