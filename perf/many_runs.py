"""`runs` and `compare latest` on a folder of 10,000 like-for-like runs. The target for each is 2 s."""

import sys
import tempfile
from pathlib import Path

from perf.compare import alternate, print_figures, seconds_of
from tests.nights import night, put, whole_suite


def main(count=10_000):
    suites = [whole_suite(seed) for seed in range(101)]
    with tempfile.TemporaryDirectory() as store:
        for number in range(count):
            last = put(Path(store), night(number, suites[number % len(suites)], hours=1))
        print(f"{count} runs of {len(last.measurements)} measurements and {len(last.as_json()) // 1000} kB each")
        command = [sys.executable, "-m", "orchestrator"]
        contenders = {
            "--version": lambda: seconds_of(*command, "--version"),
            "runs": lambda: seconds_of(*command, "runs", "--store", store),
            "compare latest": lambda: seconds_of(*command, "compare", "latest", "--store", store),
        }
        print_figures(alternate(contenders, rounds=5), "s")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
