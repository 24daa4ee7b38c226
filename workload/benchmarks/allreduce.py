"""Many buckets in flight at once, as in data-parallel training."""

import torch
import torch.distributed as dist

from workload.contract.benchmarks.allreduce import AllreduceOptions
from workload.contract.record import Params
from workload.runtime.data import Summands, check_pattern, fill_with_pattern
from workload.runtime.harness import Harness


def run(options: AllreduceOptions, harness: Harness) -> None:
    ranks = harness.world_size
    summands = Summands(harness.seed_for("allreduce"), ranks, torch.float32, harness.device)
    own, total = summands.of(harness.rank), summands.sum_of(range(ranks))
    buckets = [torch.empty(options.bucket_size, device=harness.device) for _ in range(options.num_buckets)]
    clock = harness.clock(warmup=2, operations=len(buckets))
    for epoch in clock.rounds(options.num_epochs):
        # Each bucket of each epoch has its own offset, so that a stale or swapped one is wrong.
        numbered = list(enumerate(buckets, start=epoch * len(buckets)))
        for number, bucket in numbered:
            fill_with_pattern(bucket, own, number)
        with clock:
            for work in [dist.all_reduce(bucket, async_op=True) for bucket in buckets]:
                work.wait()
        for number, bucket in numbered:
            check_pattern(bucket, total, f"The sum of bucket {number % len(buckets)} in epoch {epoch}", number)
    timing, size = clock.timing(), buckets[0].nbytes
    params: Params = {"algorithm": "native", "bytes": size, "num_buckets": len(buckets), "dtype": "float32"}
    if ranks == 1:
        harness.report(harness.time("time", params, timing))
        harness.absent(["algbw", "busbw"], params, "with one rank nothing is sent")
    else:
        harness.report(
            harness.time("time", params, timing),
            harness.rate("algbw", params, timing, size),
            harness.rate("busbw", params, timing, size * 2 * (ranks - 1) / ranks),
        )
