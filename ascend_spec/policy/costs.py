"""Estimates, for the drafting policy, what a step costs under each choice.

A probe is compared with the steps just before it, so that a slow drift in time cancels. The log of
a step's time is taken to be a Gaussian process over the choices. So a probe of one choice also
tells of all that share its length, its passes or its kind, and few probes are needed.
"""

import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ascend_spec.policy.choice import Choice
from ascend_spec.policy.estimates import Estimate

_DRIFT_PER_STEP = 5e-4**2  # Variance that a cost gains, as contexts grow and shrink.
_RECENT_STEPS, _FEWEST_STEPS, _MOST_COMPARISONS = 64, 4, 32

# The prior, for each entry of `_features`: the slope of the cost along it, the doubt about that
# slope, and how far the cost may stray from a straight line in one unit.
_SLOPES = np.array([0.3, 0.2, 0.0, 0.0])
_SLOPE_VARIANCES = np.array([0.4, 0.2, 0.07, 0.03]) ** 2
_BEND_VARIANCES = np.array([0.2, 0.05, 0.0, 0.0]) ** 2
_OWN_VARIANCE = 0.02**2  # Of what no other choice shares.
_ODD = 3  # Standard deviations of surprise, past which a choice is unlike all the others.

Pair = tuple[Choice, Choice]  # Its cost is the log of the first's step time over the second's.


class Timing(NamedTuple):
    batch_size: int
    seconds: float


class StepCosts:
    """Holds the timings at one load."""

    def __init__(self) -> None:
        self._recent: deque[Timing] = deque(maxlen=_RECENT_STEPS)
        self._measured: dict[Pair, tuple[Estimate, int]] = {}  # With the step of its last probe.
        self._own_variances: dict[Choice, float] = {}  # Of odd ones, such as those with no graph.

    @property
    def has_a_baseline(self) -> bool:
        return len(self._recent) >= _FEWEST_STEPS

    def add_settled(self, timing: Timing) -> None:
        self._recent.append(timing)

    def clear_baseline(self) -> None:
        self._recent.clear()

    def add_probe(self, pair: Pair, timings: Sequence[Timing], now: int) -> None:
        """Adds the timings of the pair's first choice. Its second is the settled one."""
        found = _compared(timings, self._recent)
        (expected,) = self.of([pair], now)
        if (found.mean - expected.mean) ** 2 > _ODD**2 * (found.variance + expected.variance):
            self._own_variances[pair[0]] = (found.mean - expected.mean) ** 2
        if pair in self._measured:
            (mean, variance), then = self._measured.pop(pair)
            surprise = found.mean - mean
            variance += _DRIFT_PER_STEP * (now - then)
            variance = max(variance, surprise**2 / 4 - found.variance)  # It may have changed.
            weight = variance / (variance + found.variance)
            found = Estimate(mean + weight * surprise, weight * found.variance)
        self._measured[pair] = found, now
        if len(self._measured) > _MOST_COMPARISONS:
            del self._measured[next(iter(self._measured))]

    def of(self, pairs: Sequence[Pair], now: int) -> list[Estimate]:
        known, every = len(self._measured), [*self._measured, *pairs]
        choices = {choice: None for pair in every for choice in pair}
        places = {choice: place for place, choice in enumerate(choices)}
        signs = np.zeros((len(every), len(choices)))
        for row, (first, second) in zip(signs, every, strict=True):
            row[places[first]] += 1
            row[places[second]] -= 1
        features = np.array([*map(_features, choices)])
        prior = (features * _SLOPE_VARIANCES) @ features.T
        prior += np.minimum(features[:, None], features) @ _BEND_VARIANCES
        prior += np.diag([self._own_variances.get(choice, _OWN_VARIANCE) for choice in choices])
        means, covariances = signs @ features @ _SLOPES, signs @ prior @ signs.T

        found = self._measured.values()
        noise = [each.variance + _DRIFT_PER_STEP * (now - then) for each, then in found]
        between = covariances[:known, known:]
        weights = np.linalg.solve(covariances[:known, :known] + np.diag(noise), between)
        surprises = np.array([each.mean for each, _ in found]) - means[:known]
        variances = covariances.diagonal()[known:] - (weights * between).sum(0)
        posterior = (means[known:] + surprises @ weights).tolist(), variances.clip(0).tolist()
        return [*map(Estimate, *posterior)]


def _features(choice: Choice) -> tuple[float, ...]:
    length, passes = choice.shape
    return math.log1p(length), math.log1p(passes), *(bool(length) and on for on in choice.kind)


def _compared(probed: Sequence[Timing], settled: Sequence[Timing]) -> Estimate:
    """Returns the log of the first steps' time over that of the others."""
    (sizes, times), (probed_sizes, probed_times) = np.log(settled).T, np.log(probed).T
    # The batch moves within a load, and a step's time grows with it by a power from 0 to 1.
    offsets = sizes - sizes.mean()
    power = np.clip(offsets @ _without_stalls(times) / (offsets @ offsets + 0.01), 0, 1)
    baseline = _without_stalls(times - power * sizes)
    ours = _without_stalls(probed_times - power * probed_sizes)
    noise = (baseline.var() + 0.01**2) * (1 / len(ours) + 2 / len(baseline))
    return Estimate(float(ours.mean() - baseline.mean()), float(noise))


def _without_stalls(times: np.ndarray) -> np.ndarray:
    """Returns `times` with outliers capped, as a garbage collection can hold up any one step."""
    middle = np.median(times)
    return np.minimum(times, middle + 3 * np.median(np.abs(times - middle)))
