"""Every collective over a range of sizes, with the sizes and bandwidths of nccl-tests."""

import statistics
from typing import Any

import torch
import torch.distributed as dist

from workload.benchmarks.collectives.batches import Batch, Batches, is_in_place
from workload.benchmarks.collectives.memory import largest_buffer
from workload.contract import traffic
from workload.contract.benchmarks.collectives import BATCH_BYTES, CollectivesOptions
from workload.contract.record import Measurement, Params
from workload.contract.traffic import Op
from workload.contract.units import format_size
from workload.runtime.clock import Clock, time_each
from workload.runtime.harness import Harness

_RATES = ["algbw", "busbw"]
# Up to this size each call is also timed by itself.
_SMALL_BYTES = 2**19
# Up to this size of a piece, a call's time is latency.
_LATENCY_BYTES = 4096
# A figure for each node at every size would swamp the log of a large cluster.
_SIZES_BY_GROUP = 3


def run(options: CollectivesOptions, harness: Harness) -> None:
    groups = traffic.groups_of(options.scope, harness.num_nodes, harness.procs)
    group = harness.own_group(groups) if len(groups) > 1 else dist.group.WORLD
    assert group is not None
    # NCCL takes its own memory on a group's first call, which every rank must make.
    dist.all_reduce(torch.zeros(1, device=harness.device), group=group)
    harness.synchronize()
    harness.barrier()
    if harness.device.type == "cpu" and "reduce_scatter" in options.ops:
        harness.notice("gloo makes a reduce_scatter out of a whole all_reduce, and so sends twice what busbw counts.")
    sweep = _Sweep(options, harness, group, groups)
    for highlights in [sweep.time(op) for op in options.ops]:
        if highlights:
            harness.report(*highlights)
    if len(groups) > 1:
        dist.destroy_process_group(group)


def time_batch(batch: Batch, samples: int, what: str, harness: Harness) -> Clock:
    clock = harness.clock(operations=len(batch.calls))
    for sample in clock.rounds(samples):
        batch.fill(sample)
        with clock:
            for call in batch.calls:
                call()
        batch.check(sample, what)
    return clock


class _Sweep:
    def __init__(self, options: CollectivesOptions, harness: Harness, group: dist.ProcessGroup, groups: list[range]):
        self._options, self._harness, self._ranks = options, harness, group.size()
        self._own_group = next(number for number, ranks in enumerate(groups) if harness.rank in ranks)
        self._groups = len(groups)
        room = largest_buffer(harness)
        self._sizes = self._sizes_within(room)
        self._batch_bytes = min(BATCH_BYTES["cuda" if harness.device.type == "cuda" else "cpu"], room)
        largest = self._sizes[-1] if options.ops != ["barrier"] else 0
        length = max(largest, min(self._batch_bytes, largest * options.iters)) // traffic.ELEMENT_BYTES[options.dtype]
        seed = harness.seed_for("collectives", self._own_group)
        self._batches = Batches(group, seed, length, getattr(torch, options.dtype), harness.device)

    def time(self, op: Op) -> list[Measurement]:
        """Reports every size, and returns the latency floor and the peak bandwidth."""
        options, harness = self._options, self._harness
        params = {key: value for key, value in self._params(op, 0).items() if key != "bytes"}
        counts = sorted({traffic.count_of(op, size, options.dtype, self._ranks) for size in self._sizes} - {0})
        if op == "barrier":
            counts = [0]
        elif self._ranks == 1:
            missing = ["time", *_RATES] if op == "sendrecv" else _RATES
            harness.absent(missing, params, "in a group of one rank nothing is sent")
            if op == "sendrecv":
                return []
        if not counts:
            unit = f"{traffic.PIECE_ALIGNMENT} bytes for each rank" if op in traffic.IN_PIECES else "one element"
            harness.absent(["time", *_RATES], params, f"no size holds {unit}; raise max_size")
            return []
        measured = [each for count in counts for each in self._time(op, count, count in counts[-_SIZES_BY_GROUP:])]
        highlights = []
        if counts[0] * traffic.ELEMENT_BYTES[options.dtype] <= _LATENCY_BYTES:
            floor = min((each for each in measured if each.metric == "time"), key=lambda each: each.value)
            highlights.append(_highlight("latency_floor", params, floor))
        else:
            harness.absent(["latency_floor"], params, "no size is small enough; lower min_size")
        if rates := [each for each in measured if each.metric == "busbw"]:
            highlights.append(_highlight("peak_busbw", params, max(rates, key=lambda each: each.value)))
        return highlights

    def _time(self, op: Op, count: int, by_group: bool) -> list[Measurement]:
        options, harness = self._options, self._harness
        size = traffic.size_of(op, count, options.dtype, self._ranks)
        calls = max(1, min(options.iters, self._batch_bytes // max(size, 1)))
        batch, what = self._batches.make(op, count, calls, options.in_place), f"{op} of {format_size(size)}"
        clock = time_batch(batch, options.num_samples, what, harness)
        timing, params = clock.timing(), self._params(op, size)
        details: dict[str, Any] = {"count": count, "ranks": self._ranks}
        if size <= _SMALL_BYTES and calls > 1:
            details["single_calls"] = self._single_calls(batch, what)
        measurements = [harness.time("time", params, timing, **details)]
        if size and self._ranks > 1:
            for metric, moved in zip(_RATES, (size, size * traffic.bus_factor(op, self._ranks)), strict=True):
                details = {"from_mean_over_ranks": moved / timing.details["mean_over_ranks"] / 1e9}
                if metric == "busbw" and by_group and options.scope != "all":
                    rates = (moved / seconds / 1e9 for seconds in clock.medians_by_group(self._own_group, self._groups))
                    key = "by_node" if options.scope == "within-nodes" else "by_device_index"
                    details[key] = [float(f"{rate:.4g}") for rate in rates]
                measurements.append(harness.rate(metric, params, timing, moved, **details))
        harness.report(*measurements)
        return measurements

    def _single_calls(self, batch: Batch, what: str) -> dict[str, float]:
        """In a pass of its own, since reading the clock after each call would add to the samples."""
        sample = self._options.num_samples + 1
        batch.fill(sample)
        self._harness.synchronize()
        self._harness.barrier()
        seconds = time_each(batch.calls, self._harness.device)
        batch.check(sample, what)
        return {"min": min(seconds), "median": statistics.median(seconds), "max": max(seconds)}

    def _sizes_within(self, room: int) -> list[int]:
        options = self._options
        asked = list(traffic.sweep(options.min_size, options.max_size, options.factor))
        sizes = [size for size in asked if size <= room] or [1 << (room.bit_length() - 1)]
        if sizes != asked:
            self._harness.notice(
                f"collectives: the largest size was lowered from {format_size(asked[-1])} to "
                f"{format_size(sizes[-1])}, to fit the memory."
            )
        return sizes

    def _params(self, op: Op, size: int) -> Params:
        options = self._options
        return traffic.collective_params(op, size, options.dtype, options.scope, is_in_place(op, options.in_place))


def _highlight(metric: str, params: Params, best: Measurement) -> Measurement:
    return best.model_copy(update={"metric": metric, "params": params, "details": {"at_bytes": best.params["bytes"]}})
