"""Compares contenders by alternating runs, so that a machine's drift falls on all alike."""

import statistics
import subprocess
import time


def alternate(contenders, rounds, warmup=1):
    """Calls each `name: function` in turn, in an order that rotates. A function returns the figure of one run."""
    names = list(contenders)
    figures = {name: [] for name in names}
    for number in range(warmup + rounds):
        turn = number % len(names)
        for name in names[turn:] + names[:turn]:
            figure = contenders[name]()
            if number >= warmup:
                figures[name].append(figure)
    return figures


def print_figures(figures, unit):
    for name, runs in figures.items():
        print(
            f"{name:<28}{statistics.median(runs):8.3f} {unit}   ({min(runs):.3f} to {max(runs):.3f}, {len(runs)} runs)"
        )


def ratio(figures, first, second):
    """The median of the ratios within each round."""
    return statistics.median(a / b for a, b in zip(figures[first], figures[second], strict=True))


def seconds_of(*command, **options):
    began = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True, **options)
    return time.perf_counter() - began
