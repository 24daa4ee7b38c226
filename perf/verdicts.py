"""False alarms and detection in seeded simulations: 500 metrics, noise from 0.5% to 15%, 30 earlier nights."""

import math
import random
import sys
from dataclasses import dataclass

from orchestrator.results.detection import REGRESSIONS, Series, yardsticks

METRICS, NIGHTS = 500, 30
LEAST_NOISE, MOST_NOISE = 0.005, 0.15


def normal(rng, noise):
    return max(0.05, 1 + rng.gauss(0, noise))


def log_normal(rng, noise):
    return math.exp(rng.gauss(0, noise))


def heavy_tailed(rng, noise):
    """Student's t with 3 degrees of freedom, scaled to the same variance."""
    return math.exp(noise * rng.gauss(0, 1) / math.sqrt(rng.gammavariate(1.5, 2)))


@dataclass
class Rates:
    false_alarms: float
    first_night: float
    # As a regression, or as unconfirmed.
    listed: float
    by_second_night: float


def simulate(draw, histories, nights_each, freak=False, evenly=False, seed=0):
    """A slowdown multiplies a time by 1 + 8 times its noise, and at least by 1.05. Each metric is tried on its own.

    The noises' logarithms are spread evenly, or with `evenly` the noises themselves, which makes most of them large.
    """
    rng, runs = random.Random(seed), list(map(str, range(NIGHTS + 1)))
    alarms = first = listed = second = 0
    for _ in range(histories):
        shares = [rng.random() for _ in range(METRICS)]
        noises = [
            LEAST_NOISE + (MOST_NOISE - LEAST_NOISE) * share
            if evenly
            else LEAST_NOISE * (MOST_NOISE / LEAST_NOISE) ** share
            for share in shares
        ]
        slowdowns = [1 + max(0.05, 8 * noise) for noise in noises]
        odd_night = rng.randrange(NIGHTS) if freak else None
        pasts = [[draw(rng, noise) * (3 if night == odd_night else 1) for night in range(NIGHTS)] for noise in noises]
        sticks = yardsticks([Series(past, runs[:-1]) for past in pasts], METRICS)
        for _ in range(nights_each):
            kinds = [stick.assess(draw(rng, noise)).kind for stick, noise in zip(sticks, noises, strict=True)]
            alarms += any(kind in REGRESSIONS for kind in kinds)
        slowed = [
            [draw(rng, noise) * factor for _ in range(2)] for noise, factor in zip(noises, slowdowns, strict=True)
        ]
        kinds = [stick.assess(values[0]).kind for stick, values in zip(sticks, slowed, strict=True)]
        caught = [kind in REGRESSIONS for kind in kinds]
        first, listed = first + sum(caught), listed + sum(caught) + kinds.count("unconfirmed")
        # Those that were missed have a slow night behind them. The others go on as they were.
        later = [
            Series([*past, draw(rng, noise) if was_caught else values[0]], runs)
            for past, noise, values, was_caught in zip(pasts, noises, slowed, caught, strict=True)
        ]
        for stick, values, was_caught in zip(yardsticks(later, METRICS), slowed, caught, strict=True):
            second += was_caught or stick.assess(values[1]).kind in REGRESSIONS
    return Rates(
        alarms / (histories * nights_each), *(count / (histories * METRICS) for count in (first, listed, second))
    )


def main(histories=100, nights_each=40):
    cases = {
        "normal": {"draw": normal},
        "normal, mostly large": {"draw": normal, "evenly": True},
        "log-normal": {"draw": log_normal},
        "log-normal, mostly large": {"draw": log_normal, "evenly": True},
        "normal, one night 3 times as slow": {"draw": normal, "freak": True},
        "heavy-tailed": {"draw": heavy_tailed},
    }
    print(f"{histories * nights_each} quiet nights and {histories * METRICS} slowdowns in each case")
    print(f"{'noise':<36}{'false alarms':>14}{'first night':>14}{'or listed':>12}{'by the second':>16}")
    for name, case in cases.items():
        rates = simulate(histories=histories, nights_each=nights_each, **case)
        print(
            f"{name:<36}{rates.false_alarms:>14.2%}{rates.first_night:>14.1%}"
            f"{rates.listed:>12.1%}{rates.by_second_night:>16.1%}",
            flush=True,
        )
    print("Targets: false alarms on at most 1% of nights, and 95% on the first night.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
