"""What a pair's measurement holds, and when it is worse than its like."""

from dataclasses import dataclass
from functools import cached_property
from statistics import median
from typing import NamedTuple

UNREACHABLE = "unreachable"
_LATENCY_FACTOR = 3


class End(NamedTuple):
    """A device. Those of one index on all nodes make a rail."""

    node: int
    rail: int


class Pair(NamedTuple):
    first: int
    second: int
    rail: int

    @classmethod
    def of(cls, node: int, other: int, rail: int) -> "Pair":
        return cls(min(node, other), max(node, other), rail)

    @property
    def ends(self) -> tuple[End, End]:
        return End(self.first, self.rail), End(self.second, self.rail)


@dataclass(frozen=True)
class Trial:
    pair: Pair
    # Samples: GB/s from the first node to the second and back, and seconds one way.
    forward: tuple[float, ...] = ()
    backward: tuple[float, ...] = ()
    latencies: tuple[float, ...] = ()
    error: str | None = None

    @cached_property
    def bandwidth(self) -> float:
        """Of the slower direction."""
        return min(median(self.forward), median(self.backward))

    @cached_property
    def latency(self) -> float:
        return median(self.latencies)


class Standard(NamedTuple):
    """What like pairs achieve."""

    bandwidth: float
    latency: float


@dataclass(frozen=True)
class Rules:
    tolerance: float
    retests: int
    # Added to the limit on latency, for the delays of a busy host.
    latency_slack: float

    def fault(self, trial: Trial, standard: Standard | None) -> str | None:
        if trial.error is not None:
            return UNREACHABLE
        if standard is None:
            return None
        if any(is_slow(rates, standard.bandwidth, self.tolerance) for rates in (trial.forward, trial.backward)):
            return "bandwidth"
        return "latency" if min(trial.latencies) > _LATENCY_FACTOR * standard.latency + self.latency_slack else None


def is_slow(rates: tuple[float, ...], expected: float, tolerance: float) -> bool:
    """Noise only slows a sample down, so one at nearly full speed shows what the hardware can do."""
    return median(rates) < (1 - tolerance) * expected and max(rates) < (1 - tolerance / 2) * expected
