"""Estimates the plugin's figures over another server's, with 95% intervals.

The unit is a round, because the requests of one share the machine's state. Between two starts a
machine also drifts, which only a server that was measured twice can show.
"""

import math
import statistics
from collections.abc import Callable, Sequence

import numpy as np

from ascend_spec.tools.acceptance.intervals import Estimate, students_t
from ascend_spec.tools.qualify.results import Round, Run

FEWEST_ROUNDS = 3
LENGTH = "mean acceptance length"
SPEED = "tokens a second"
MEDIAN = "median latency"
P99 = "p99 latency"
_RESAMPLES = 400
# A shared machine's speed wanders by a fifth, up for one server and down for the other.
ASSUMED_DRIFT = 1.4


def _mean_length(rounds: Sequence[Round]) -> float:
    drafts = sum(each.drafts for each in rounds)
    return 1 + sum(each.accepted for each in rounds) / max(drafts, 1)


def _latency(rounds: Sequence[Round], quantile: float) -> float:
    return float(np.quantile([each for own in rounds for each in own.latencies], quantile))


Figure = Callable[[Sequence[Round]], float]
FIGURES: dict[str, Figure] = {
    LENGTH: _mean_length,
    SPEED: lambda rounds: sum(r.tokens for r in rounds) / sum(r.seconds for r in rounds),
    MEDIAN: lambda rounds: _latency(rounds, 0.5),
    P99: lambda rounds: _latency(rounds, 0.99),
}


def reply_length(rounds: Sequence[Round]) -> float:
    return sum(each.tokens for each in rounds) / sum(len(each.latencies) for each in rounds)


def rounds_at(size: int, runs: Sequence[Run]) -> list[list[Round]]:
    """Returns the rounds of each run that had enough of them at this concurrency."""
    return [rounds for run in runs if len(rounds := run.rounds.get(size, [])) >= FEWEST_ROUNDS]


def drift(by_role: Sequence[list[list[Round]]]) -> tuple[float, int] | None:
    """Returns how the log of a server's speed varies between starts, and the degrees of freedom."""
    squares, freedom = 0.0, 0
    for runs in by_role:
        if len(runs) > 1:
            count = min(map(len, runs))
            speeds = [math.log(FIGURES[SPEED](rounds[:count])) for rounds in runs]
            squares += statistics.pvariance(speeds) * len(speeds)
            freedom += len(speeds) - 1
    return (math.sqrt(squares / freedom), freedom) if freedom else None


def ratio(
    figure: Figure,
    ours: Sequence[Sequence[Round]],
    theirs: Sequence[Sequence[Round]],
    between_starts: tuple[float, int] | None = None,
) -> Estimate:
    """Returns a figure's ratio over the rounds that all of these runs have had."""
    count = min(map(len, [*ours, *theirs]))

    def log_ratio(places: Sequence[int]) -> float:
        means = [
            statistics.fmean(math.log(figure([rounds[i] for i in places])) for rounds in runs)
            for runs in (ours, theirs)
        ]
        return means[0] - means[1]

    resamples = np.random.default_rng(0).integers(count, size=(_RESAMPLES, count)).tolist()
    # With few rounds a bootstrap's own percentiles are too narrow. Its spread and t are not.
    error = float(np.std(list(map(log_ratio, resamples)))) * math.sqrt(count / (count - 1))
    margin = students_t(count - 1) * error
    if between_starts:
        deviation, freedom = between_starts
        error = deviation * math.sqrt(1 / len(ours) + 1 / len(theirs))
        # A single repeat has a t of 12.7. It should not leave more doubt than no repeat at all.
        reach = min(students_t(freedom) * error, math.log(ASSUMED_DRIFT))
        margin = math.hypot(margin, max(reach, students_t(max(freedom, 2)) * error))
    centre = log_ratio(range(count))
    return Estimate(*(math.exp(centre + shift) for shift in (0, -margin, margin)))
