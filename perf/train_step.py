"""Is train-step true? `python -m perf.train_step throughput` against a bare loop, and `sleeps` against known times."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

from perf.compare import alternate, print_figures, ratio

PROFILES = Path(__file__).parents[1] / "tests/workload/profiles.py"
SLEEPS = {"data": 0.02, "forward": 0.04, "backward": 0.03, "optimizer": 0.01}


def output_of(*words):
    command, one_thread = [sys.executable, "-m", *map(str, words)], os.environ | {"OMP_NUM_THREADS": "1"}
    return subprocess.run(command, env=one_thread, check=True, capture_output=True, text=True).stdout


def measurements(*flags):
    return json.loads(output_of("workload", "train-step", "--json", *flags))["measurements"]


def throughput(given):
    if not given.default_allocator:
        # Whether glibc hands a step's memory back and faults it in again depends on a process's earlier allocations.
        os.environ.update(MALLOC_MMAP_THRESHOLD_=str(2**30), MALLOC_TRIM_THRESHOLD_=str(2**30))
    size = ["--width", given.width, "--num-steps", given.steps, "--warmup-steps", 5]
    torchrun = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={given.procs}"]

    def ours():
        found = measurements("--procs", given.procs, *size)
        return next(each["value"] for each in found if each["metric"] == "samples_per_second")

    def bare():
        return float(output_of(*([*torchrun, "-m"] if given.procs > 1 else []), "perf.bare_training_loop", *size))

    figures = alternate({"train-step": ours, "bare loop": bare}, given.rounds, warmup=0)
    print_figures(figures, "samples/s")
    print(f"train-step / bare loop: {ratio(figures, 'train-step', 'bare loop'):.3f}")


def sleeps(given):
    planted = ",".join(f"{phase}={seconds}" for phase, seconds in SLEEPS.items())
    flags = ["--config", PROFILES, "--profile", "Sleeps", "--profile-args", planted, "--procs", given.procs]
    for each in measurements(*flags):
        if seconds := SLEEPS.get(each["params"].get("phase")):
            phase, error = each["params"]["phase"], each["value"] / seconds - 1
            print(f"{phase:<12}{seconds * 1e3:4.0f} ms planted, {each['value'] * 1e3:.2f} ms ({error:+.1%})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=["throughput", "sleeps"])
    for flag, default in (("--procs", 1), ("--width", 64), ("--steps", 100), ("--rounds", 9)):
        parser.add_argument(flag, type=int, default=default)
    parser.add_argument("--default-allocator", action="store_true")
    arguments = parser.parse_args()
    {"throughput": throughput, "sleeps": sleeps}[arguments.check](arguments)
