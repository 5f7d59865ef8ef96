"""Judges a report against another run, against no speculation, and against a gate."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ascend_spec.tools import ToolError
from ascend_spec.tools.acceptance.counts import Counts
from ascend_spec.tools.acceptance.intervals import Estimate, jackknife_error, ratios_without_each
from ascend_spec.tools.acceptance.report import Report, Timing


@dataclass(frozen=True)
class Comparison:
    source: str
    mean_acceptance_length: float  # The other run's.
    ratio: float  # This run's length over the other's.
    p_value: float
    differs: bool
    time_ratios: dict[int, float]  # This run's time for a token over the other's, by batch size.


@dataclass(frozen=True)
class Payoff:
    batch_size: int
    speedup: float  # Measured.
    best_k: int
    best_speedup: float  # Estimated.


def compare(report: Report, other: Report) -> Comparison:
    """Tests the mean length and each shared position, with Bonferroni's correction."""
    ours, theirs = report.counts, other.counts
    if not theirs.drafts:
        raise ToolError(f"{other.source} holds no drafts to compare with.")
    lengths = ours.mean_length.value, theirs.mean_length.value
    chances = [_chance_of(lengths[0] - lengths[1], *_error_of_the_gap(ours, theirs))]
    for mine, others in zip(ours.per_position, theirs.per_position, strict=False):
        pooled = (mine + others) / (ours.drafts + theirs.drafts)
        weight = 1 / ours.effective_drafts + 1 / theirs.effective_drafts
        error = math.sqrt(max(0, pooled * (1 - pooled)) * weight)
        chances.append(_chance_of(mine / ours.drafts - others / theirs.drafts, error, math.inf))
    p_value = min(1.0, len(chances) * min(chances))
    paces = {timing.batch_size: timing.seconds_per_token for timing in other.timings}
    times = {
        timing.batch_size: timing.seconds_per_token / paces[timing.batch_size]
        for timing in report.timings
        if paces.get(timing.batch_size)
    }
    ratio = lengths[0] / lengths[1]
    return Comparison(other.source, lengths[1], ratio, p_value, p_value < 0.05, times)


def _error_of_the_gap(ours: Counts, theirs: Counts) -> tuple[float, float]:
    """Returns the standard error of the gap in mean length, and its degrees of freedom."""
    known = [counts for counts in (ours, theirs) if counts.knows_its_spread]
    freedom = min((len(counts.by_prompt) - 1 for counts in known), default=math.inf)
    if len(known) < 2 or ours.by_prompt.keys() != theirs.by_prompt.keys():
        return math.hypot(ours.mean_length_error, theirs.mean_length_error), freedom
    # With the same prompts, what makes one easy in both runs is no noise.
    lengths = (ratios_without_each([c.by_prompt[name] for name in ours.by_prompt]) for c in known)
    error = jackknife_error([mine - others for mine, others in zip(*lengths, strict=True)])
    return max(error, math.hypot(ours.least_error, theirs.least_error)), freedom


def _chance_of(gap: float, error: float, freedom: float) -> float:
    from scipy import special

    return 2 * float(special.stdtr(min(freedom, 1e6), -abs(gap) / max(error, 1e-12)))


def differences(report: Report, other: Report) -> list[str]:
    """Returns a sentence for each difference in what the two runs asked for.

    The plugin and the drafter are left out: they are what is compared.
    """
    asked = ("model", "prompts", "temperature", "top_p", "top_k", "max_tokens")
    both_sent = "prompts" in report.settings and "prompts" in other.settings
    pairs = {name: (report.settings.get(name), other.settings.get(name)) for name in asked}
    return [
        f"{other.source} differs from this run in {name}: {theirs} and {ours}."
        for name, (ours, theirs) in pairs.items()
        if ours != theirs and (both_sent or None not in (ours, theirs))
    ]


def payoffs(report: Report, baseline: Report) -> list[Payoff]:
    if any(timing.counts.drafts for timing in baseline.timings):
        raise ToolError(f"{baseline.source} speculates, so it cannot be the baseline.")
    plain = {timing.batch_size: timing.seconds_per_token for timing in baseline.timings}
    timed = {timing.batch_size: timing for timing in report.timings if timing.counts.drafts}
    if not (shared := sorted(plain.keys() & timed.keys())):
        raise ToolError(
            f"the run is timed at batch sizes {sorted(timed)} and the baseline at {sorted(plain)}. "
            "Give both the same --time-at."
        )
    return [_payoff(timed[size], plain[size]) for size in shared]


def schedule(found: Sequence[Payoff]) -> dict[str, int]:
    """Returns the value for `draft_len_schedule`: each run of one K ends at its largest batch."""
    runs = itertools.groupby(found, key=lambda payoff: payoff.best_k)
    return {str(list(run)[-1].batch_size): k for k, run in runs}


def _payoff(timing: Timing, plain_step: float) -> Payoff:
    """Returns the measured speed-up at one batch size, and the best K with its estimated speed-up.

    A step's time is taken to grow in a straight line from no drafts to the measured K.
    """
    rates = [rate.value for rate in timing.counts.cumulative]
    step = timing.seconds_per_token * timing.counts.mean_length.value
    per_draft = (step - plain_step) / max(len(rates), 1)
    speedups = [
        (1 + sum(rates[:k])) * plain_step / (plain_step + k * per_draft)
        for k in range(len(rates) + 1)
    ]
    best = max(speedups)
    measured = plain_step / timing.seconds_per_token
    return Payoff(timing.batch_size, measured, speedups.index(best), best)


@dataclass(frozen=True)
class Gate:
    """Holds `--expect` and `--at-least`. A fleet must pass, and no replica may surely fail."""

    expected: Sequence[float]  # Cumulative rates.
    tolerance: float
    at_least: Sequence[float]  # The same, or one mean length above 1.

    def misses(self, report: Report) -> list[str]:
        found = list(self._misses_of(report.counts, beyond_noise=False))
        checks = len(report.fleet) * (len(self.expected) + len(self.at_least))
        for name, counts in report.fleet.items():
            own = counts.one_of(checks)
            misses = self._misses_of(own, True) if own.drafts else ["it made no drafts"]
            found += [f"{name}: {miss}" for miss in misses]
        return found

    def _misses_of(self, counts: Counts, beyond_noise: bool) -> Iterator[str]:
        def is_outside(found: Estimate, low: float, high: float) -> bool:
            least, most = found[1:] if beyond_noise else (found.value, found.value)
            return round(most - low, 12) < 0 or round(least - high, 12) > 0

        rates, floors = counts.cumulative, self.at_least
        if floors and floors[0] > 1:
            if is_outside(length := counts.mean_length, floors[0], length.high):
                yield f"the mean length is {length.value:.3f}, below {floors[0]:g}"
            floors = ()
        if (count := max(len(self.expected), len(floors))) > len(rates):
            yield f"{count} rates are expected, but the run has {len(rates)}"
            return
        for position, (rate, wanted) in enumerate(zip(rates, self.expected, strict=False)):
            if is_outside(rate, wanted - self.tolerance, wanted + self.tolerance):
                bound = f"not within {self.tolerance:g} of {wanted:g}"
                yield f"token {position} is at {rate.value:.3f}, {bound}"
        for position, (rate, floor) in enumerate(zip(rates, floors, strict=False)):
            if is_outside(rate, floor, 1):
                yield f"token {position} is at {rate.value:.3f}, below {floor:g}"
