"""The survey as measurements, with the figures of each pair and device in a size that fits a log."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from statistics import median
from typing import Any, Literal

from workload.benchmarks.links.devices import UNITS, Load, Speeds
from workload.benchmarks.links.rounds import relation
from workload.benchmarks.links.trials import End, Trial
from workload.contract.record import Measurement, Params

_MOST_SAMPLES, _MOST_NODE_PAIRS, _MOST_DEVICE_PAIRS = 256, 8192, 1024


def pair_measurements(survey: Sequence[Trial], places: Sequence[str], procs: int, size: int) -> list[list[Measurement]]:
    """For all pairs, and then for each distance if there are several."""
    live = [trial for trial in survey if trial.error is None]
    if not live:
        return []
    by_distance = defaultdict(list)
    for trial in live:
        by_distance[relation(places[trial.pair.first], places[trial.pair.second]).split()[0]].append(trial)
    groups = {"all": live} | (dict(sorted(by_distance.items())) if len(by_distance) > 1 else {})
    rows = []
    for distance, trials in groups.items():
        params: Params = {"pairs": distance, "bytes": size}
        rates = [trial.bandwidth for trial in trials]
        rows.append(
            [
                _measurement("bandwidth", params, "GB/s", "higher", rates),
                _measurement("lowest_bandwidth", params, "GB/s", "higher", [min(rates)]),
                _measurement("latency", params, "s", "lower", [trial.latency for trial in trials]),
            ]
        )
    bandwidth, _, latency = rows[0]
    bandwidth.details["node_pairs"] = _columns(_worst_of_node_pairs(survey))
    if len(survey) <= _MOST_DEVICE_PAIRS:
        bandwidth.details["device_pairs"] = _columns(survey)
    bandwidth.details["by_device"] = _by_device(live, len(places), procs, lambda trial: trial.bandwidth)
    latency.details["by_device"] = _by_device(live, len(places), procs, lambda trial: trial.latency)
    if any(places):
        bandwidth.details["places"] = list(places)
    return rows


def device_measurements(speeds: Sequence[Speeds], procs: int, load: Load) -> list[Measurement]:
    params: Params = {"devices": "all", "matrix_side": load.side, "dtype": load.dtype, "bytes": load.copy_bytes}
    measurements = []
    for check, unit in UNITS.items():
        values = [median(each[check]) for each in speeds]
        measurements.append(_measurement(check, params, unit, "higher", values))
        nodes = (values[first : first + procs] for first in range(0, len(values), procs))
        measurements[-1].details["by_device"] = [list(map(_short, node)) for node in nodes]
    return measurements


def _measurement(
    metric: str, params: Params, unit: str, better: Literal["lower", "higher"], values: list[float]
) -> Measurement:
    """A sample is one pair's or device's median. Of very many, evenly spaced quantiles are kept."""
    samples = values
    if len(values) > _MOST_SAMPLES:
        ordered = sorted(values)
        samples = [ordered[round(step * (len(values) - 1) / _MOST_SAMPLES)] for step in range(_MOST_SAMPLES + 1)]
    figures: dict[str, Any] = {"value": median(samples), "samples": samples, "details": {"measured": len(values)}}
    return Measurement(benchmark="links", metric=metric, params=params, unit=unit, better=better, **figures)


def _worst_of_node_pairs(survey: Sequence[Trial]) -> list[Trial]:
    worst: dict[tuple[int, int], Trial] = {}
    for trial in sorted(survey, key=lambda each: each.bandwidth if each.error is None else 0):
        worst.setdefault(trial.pair[:2], trial)
    return list(worst.values())[:_MOST_NODE_PAIRS]


def _columns(trials: Iterable[Trial]) -> dict[str, list[Any]]:
    """A pair that passed no data has None for its figures."""
    rows = [
        (
            *each.pair,
            *(_short(median(all_)) if all_ else None for all_ in (each.forward, each.backward, each.latencies)),
        )
        for each in sorted(trials, key=lambda each: each.pair)
    ]
    names = ("first", "second", "device", "forward", "backward", "latency")
    return dict(zip(names, map(list, zip(*rows, strict=True)), strict=True))


def _by_device(live: Sequence[Trial], nodes: int, procs: int, figure: Callable[[Trial], float]) -> list[list[Any]]:
    """By node and device, the median over its partners."""
    values = defaultdict(list)
    for trial in live:
        for end in trial.pair.ends:
            values[end].append(figure(trial))
    medians = {end: _short(median(own)) for end, own in values.items()}
    return [[medians.get(End(node, rail)) for rail in range(procs)] for node in range(nodes)]


def _short(value: float) -> float:
    return float(f"{value:.4g}")
