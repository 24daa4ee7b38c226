"""Decides whether tonight's figures are worse than their past. It knows only numbers; docs/verdicts.md explains it."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import linear_regression
from typing import Literal

from orchestrator.results.levels import LEAST_NOISE, Level, Past, describe_past
from orchestrator.results.student import critical

LEAST_NIGHTS = 5
LEAST_SLOWDOWN = 0.035
# The chances that noise alone raises an alarm on a night, over all metrics: by one figure, and by a shift.
NIGHT_CHANCE, _SHIFT_CHANCE = 0.006, 0.0005
# A suite of a few metrics does not get the whole chance, since real noise is never quite normal.
LEAST_TESTS = 20
_FREAK_CHANCE = 5e-5
# Of NIGHT_CHANCE, what two nights together may add to it.
_PAIR_SHARE = 0.15
_LEAST_COST = math.log1p(LEAST_SLOWDOWN)
# In standard deviations: what is still bad after a bad night, and what is better than a shifted level.
_STILL_BAD, _RECOVERED = 3.0, 2.5
_SPIKY_NIGHTS = 8
# However skewed the noise is, this many times the usual limit is beyond it.
_MOST_ALLOWANCE = 1.7

Kind = Literal["steady", "improved", "unconfirmed", "sudden", "shift", "drift"]
REGRESSIONS: tuple[Kind, ...] = ("sudden", "shift", "drift")


@dataclass(frozen=True)
class Series:
    """One metric's earlier values, all positive, oldest first."""

    values: Sequence[float]
    # What tells the nights apart, so that different series' freaks can be matched.
    runs: Sequence[str]
    higher_is_better: bool = False
    benchmark: str = ""
    # The night from which the user has accepted a new baseline.
    fresh_start: int = 0
    # Each value's place among all runs, if some were left out.
    places: Sequence[int] = ()

    def cost(self, value: float) -> float:
        return math.log(max(value, 1e-30)) * (-1 if self.higher_is_better else 1)

    def value(self, cost: float) -> float:
        return math.exp(-cost if self.higher_is_better else cost)


@dataclass(frozen=True)
class Assessment:
    kind: Kind
    baseline: float
    noise: float
    # The least slowdown that one night would have shown.
    sensitivity: float
    # The first night of a shift or a drift.
    since: int | None = None


class Yardstick:
    """What one series' past says of its next value."""

    def __init__(self, series: Series, tests: int) -> None:
        self.series, self._chance = series, NIGHT_CHANCE / tests
        costs = list(map(series.cost, series.values))
        self.past = describe_past(costs, series.fresh_start, max(_FREAK_CHANCE, self._chance), _SHIFT_CHANCE / tests)
        self._levels = [level for level in self.past.levels if level.nights[0] >= series.fresh_start]
        # The best level that lasted, so that neither a shift nor a drift ever becomes the norm by itself.
        lasting = [self._levels[0], *(level for level in self._levels if len(level.nights) >= LEAST_NIGHTS)]
        self._baseline = min(lasting, key=lambda level: level.mean)
        self._noise, self._widening = self.past.noise, math.sqrt(1 + 1 / len(self._baseline.nights))
        self._limit = self._first_night_limit = self._usual_limit()

    def spikes(self) -> dict[str, float]:
        """By run, how far each freak night lay on the bad side, in standard deviations."""
        past = self.past
        sizes = {night: (past.costs[night] - past.level_near(night).mean) / self._noise for night in past.freaks}
        return {self.series.runs[night]: size for night, size in sizes.items() if size > 0}

    def calibrate(self, power: float, spike: float) -> None:
        """Takes the noise as normal in the Box-Cox scale of this power, with spikes of up to this many deviations."""
        if abs(power) > 0.01:
            scaled = [math.expm1(power * residual) / power for residual in self.past.residuals()]
            mean = sum(scaled) / len(scaled)
            noise = max(LEAST_NOISE, math.sqrt(sum([(each - mean) ** 2 for each in scaled]) / self.past.freedom))
            reach = power * (mean + self._usual_limit() * noise / self._noise)
            self._limit = min(math.log1p(reach) / power if reach > -1 else math.inf, _MOST_ALLOWANCE * self._limit)
        self._first_night_limit = max(self._limit, spike * self._noise)

    def assess(self, value: float) -> Assessment:
        kind, since = self._classify(self.series.cost(value) - self._baseline.mean)
        sensitivity = math.expm1(min(max(self._first_night_limit, _LEAST_COST), 100))
        return Assessment(kind, self.series.value(self._baseline.mean), self._noise, sensitivity, since)

    def _usual_limit(self) -> float:
        return critical(self._chance, self.past.freedom) * self._noise * self._widening

    def _classify(self, excess: float) -> tuple[Kind, int | None]:
        shifted = self._levels[-1].mean - self._baseline.mean
        is_shifted = shifted >= _LEAST_COST and len(self._levels[-1].nights) > 1
        if is_shifted and excess > min(shifted / 2, shifted - _RECOVERED * self._noise):
            return self._lasting()
        if excess < _LEAST_COST:
            gain = self._levels[-1].mean - self._baseline.mean - excess
            return "improved" if min(gain, -excess) > max(self._usual_limit(), _LEAST_COST) else "steady", None
        is_spiky = self._first_night_limit > self._limit
        if (since := self._bad_since()) is not None:
            halfway = (self.past.costs[-1] - self._baseline.mean) / 2
            if excess > self._limit or (not is_spiky and excess > max(halfway, _STILL_BAD * self._noise)):
                return "shift", since
        if excess <= self._limit:
            return (
                ("shift", len(self.past.costs) - 1) if not is_spiky and self._is_bad_twice(excess) else ("steady", None)
            )
        if shifted > self._noise and self._is_drift():
            return "drift", self._baseline.nights[-1] + 1
        return "sudden" if excess > self._first_night_limit else "unconfirmed", None

    def _is_bad_twice(self, excess: float) -> bool:
        """Whether tonight and last night are too much together, though neither was alone."""
        past, count = self.past, len(self._baseline.nights)
        if self._baseline.nights[-1] != len(past.costs) - 1 or count <= LEAST_NIGHTS:
            return False
        # Last night is taken out of the baseline and the noise, which it has raised.
        last = past.costs[-1] - self._baseline.mean
        squares = self._noise**2 * past.freedom - last**2 * count / (count - 1)
        noise = math.sqrt(max(LEAST_NOISE**2, squares / (past.freedom - 1)))
        both = (last + last / (count - 1), excess + last / (count - 1))
        limit = critical(self._chance * _PAIR_SHARE, past.freedom - 1) * noise * math.sqrt(1 / 2 + 1 / (count - 1))
        limit *= self._limit / self._usual_limit()
        return sum(both) / 2 > limit and min(both) > max(limit / 2, _LEAST_COST)

    def _bad_since(self) -> int | None:
        """The first of the latest nights that were each beyond the limit."""
        costs, bad = self.past.costs, self._baseline.mean + max(self._limit, _LEAST_COST)
        night = len(costs)
        while night > self.series.fresh_start and costs[night - 1] > bad:
            night -= 1
        return night if night < len(costs) else None

    def _lasting(self) -> tuple[Kind, int]:
        later = self._levels[self._levels.index(self._baseline) + 1 :]
        if self._is_drift():
            return "drift", later[0].nights[0]
        since = later[-1].nights[0]
        for level in reversed(later):
            if level.mean - self._baseline.mean < _LEAST_COST:
                break
            since = level.nights[0]
        return "shift", since

    def _is_drift(self) -> bool:
        """Whether, from the baseline on, a slope fits better than any one step."""
        costs, places = self.past.costs, self.series.places or range(len(self.past.costs))
        nights = [night for night in range(self._baseline.nights[0], len(costs)) if night not in self.past.freaks]
        if len(nights) < LEAST_NIGHTS:
            return False
        slope, intercept = linear_regression([places[night] for night in nights], [costs[night] for night in nights])
        on_slope = sum((costs[night] - intercept - slope * places[night]) ** 2 for night in nights)
        cuts = range(1, len(nights))
        steps = (Level.of(nights[:cut], costs).squares + Level.of(nights[cut:], costs).squares for cut in cuts)
        return slope > 0 and on_slope < min(steps)


def yardsticks(all_series: Sequence[Series], tests: int) -> list[Yardstick]:
    """`tests` is how many independent figures a night has. Each series has at least LEAST_NIGHTS values.

    Thirty nights of one metric cannot show the shape of its noise, but those of a whole suite can.
    """
    sticks = [Yardstick(series, max(tests, LEAST_TESTS)) for series in all_series]
    by_direction, by_benchmark = defaultdict(list), defaultdict(list)
    for stick in sticks:
        by_direction[stick.series.higher_is_better].append(stick.past)
        by_benchmark[stick.series.benchmark].append(stick)
    powers = {direction: _symmetric_power(pasts) for direction, pasts in by_direction.items()}
    for group in by_benchmark.values():
        spike = _usual_spike(group)
        for stick in group:
            stick.calibrate(powers[stick.series.higher_is_better], spike)
    return sticks


def _symmetric_power(pasts: list[Past]) -> float:
    """The Box-Cox power that leaves the noise without skew. With little evidence it is near 0, the logarithm."""
    pull, evidence = 0.0, 2.0
    for past in pasts:
        residuals, noise = past.residuals(), past.noise
        count = len(residuals)
        if past.freedom > 2:
            skew = sum([each**3 for each in residuals]) / noise**3 * count / (past.freedom * (past.freedom - 1))
            # A power p adds about 3 p noise to the skew, whose estimate has a variance of 6 / count.
            pull -= count / 6 * 3 * noise * skew
            evidence += count / 6 * (3 * noise) ** 2
    return min(1.0, max(-1.0, pull / evidence))


def _usual_spike(sticks: list[Yardstick]) -> float:
    """Where one-night spikes are routine, the size in deviations that they hardly ever reach. Otherwise 0."""
    worst: dict[str, float] = defaultdict(float)
    for stick in sticks:
        for run, size in stick.spikes().items():
            worst[run] = max(worst[run], size)
    nights = max(len(stick.series.runs) for stick in sticks)
    if len(worst) < max(_SPIKY_NIGHTS, nights / 4):
        return 0.0
    return 2 * sorted(worst.values(), reverse=True)[nights // 15]
