"""Estimates the plugin's figures over another server's, with 95% intervals.

The unit is a round, because the requests of one share the machine's state.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from ascend_spec.tools.acceptance.counts import Estimate, students_t
from ascend_spec.tools.qualify.results import Round

FEWEST_ROUNDS = 3
LENGTH = "mean acceptance length"
SPEED = "tokens a second"
MEDIAN = "median latency"
P99 = "p99 latency"
_RESAMPLES = 400


def _mean_length(rounds: Sequence[Round]) -> float:
    drafts = sum(each.counts.drafts for each in rounds)
    return 1 + sum(each.counts.accepted for each in rounds) / max(drafts, 1)


def _latency(rounds: Sequence[Round], quantile: float) -> float:
    return float(np.quantile([each for own in rounds for each in own.latencies], quantile))


FIGURES: dict[str, Callable[[Sequence[Round]], float]] = {
    LENGTH: _mean_length,
    SPEED: lambda rounds: sum(r.tokens for r in rounds) / sum(r.seconds for r in rounds),
    MEDIAN: lambda rounds: _latency(rounds, 0.5),
    P99: lambda rounds: _latency(rounds, 0.99),
}


def ratios(ours: Sequence[Round], theirs: Sequence[Round]) -> dict[str, Estimate]:
    """Returns each figure's ratio over the rounds that both have had, or none if those are few."""
    if (count := min(len(ours), len(theirs))) < FEWEST_ROUNDS:
        return {}
    resamples = np.random.default_rng(0).integers(count, size=(_RESAMPLES, count)).tolist()

    def estimate(figure: Callable[[Sequence[Round]], float]) -> Estimate:
        def log_ratio(places: Sequence[int]) -> float:
            return math.log(figure([ours[i] for i in places]) / figure([theirs[i] for i in places]))

        # With few rounds a bootstrap's own percentiles are too narrow. Its spread and t are not.
        error = float(np.std(list(map(log_ratio, resamples)))) * math.sqrt(count / (count - 1))
        centre, margin = log_ratio(range(count)), students_t(count - 1) * error
        return Estimate(*(math.exp(centre + shift) for shift in (0, -margin, margin)))

    return {name: estimate(figure) for name, figure in FIGURES.items()}
