"""The time for eight ranks to start, join, finish one small allreduce and exit, here and under torchrun."""

import sys

from perf.compare import alternate, print_figures, ratio, seconds_of

BARE = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.all_reduce(torch.ones(1))
dist.destroy_process_group()
"""
OURS = ["workload", "allreduce", "--procs", "8", "--num-epochs", "1", "--num-buckets", "1", "--bucket-size", "1"]
TORCHRUN = [
    "torch.distributed.run",
    "--standalone",
    "--local-addr",
    "127.0.0.1",
    "--nproc-per-node",
    "8",
    "--no-python",
]


def main():
    contenders = {
        "workload": lambda: seconds_of(sys.executable, "-m", *OURS),
        "torchrun": lambda: seconds_of(sys.executable, "-m", *TORCHRUN, sys.executable, "-c", BARE),
    }
    figures = alternate(contenders, rounds=5)
    print_figures(figures, "s")
    print(f"torchrun / workload: {ratio(figures, 'torchrun', 'workload'):.2f} (target: at least 3)")


if __name__ == "__main__":
    main()
