"""Holds each setting's measurements, and the estimates that follow. Intervals are at 95%."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ascend_spec.policy.schedule import Shape
from ascend_spec.tools.acceptance.intervals import Estimate, proportion, students_t

FEWEST_TURNS = 2
ARGMAX = "argmax"


class Setting(NamedTuple):
    length: int
    drafts: str  # `ARGMAX`, under which the rules are alike, or the rule for sampled drafts.
    lookups: int = 0  # So many of the last drafts are looked up.

    @property
    def shape(self) -> Shape:
        return Shape(self.length, self.length - self.lookups)


class Step(NamedTuple):
    requests: float  # Not whole in the mean of several steps.
    tokens: float
    seconds: float


Turn = list[Step]


@dataclass(frozen=True)
class Row:
    concurrency: int
    setting: Setting
    turns: int
    mean_length: Estimate
    tokens_per_second: Estimate
    seconds_per_token: Estimate  # Of one request.
    seconds_to_first_token: Estimate | None

    def surely_beats(self, other: "Row") -> bool:
        ours, theirs = self.tokens_per_second, other.tokens_per_second
        margin = math.hypot(ours.value - ours.low, theirs.high - theirs.value)
        return ours.value - theirs.value > margin


@dataclass
class Results:
    settings: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    emulated: bool = False
    complete: bool = False
    tried: list[Setting] = field(default_factory=list)
    # By concurrency, and then by setting or by length.
    turns: dict[int, dict[Setting, list[Turn]]] = field(default_factory=dict)
    waits: dict[tuple[int, int], list[float]] = field(default_factory=lambda: defaultdict(list))
    prompts: dict[int, set[str]] = field(default_factory=lambda: defaultdict(set))  # Their names.
    without_speculation: dict[int, float] = field(default_factory=dict)  # Seconds for a token.
    seconds_needed: float = 0.0  # For every setting to get its turns.

    @property
    def has_a_table(self) -> bool:
        return any(len(self.ranked(concurrency)) == len(self.tried) for concurrency in self.turns)

    def speedups(self) -> dict[int, Estimate]:
        """Returns the fastest setting's speed over no speculation's, by concurrency."""
        plain = self.without_speculation
        best = {
            size: rows[0] for size in self.turns if size in plain and (rows := self.ranked(size))
        }
        paces = {size: row.seconds_per_token for size, row in best.items()}
        return {
            size: Estimate(
                *(plain[size] / max(part, 1e-9) for part in (pace.value, pace.high, pace.low))
            )
            for size, pace in paces.items()
        }

    def ranked(self, concurrency: int) -> list[Row]:
        """Returns the settings' rows, fastest first. A setting with too few turns has no row."""
        tried = self.turns[concurrency].items()
        measured = {setting: turns for setting, turns in tried if len(turns) >= FEWEST_TURNS}
        if not measured:
            return []
        margin = _margin_of_one_turn([*measured.values()])
        rows = [self._row(concurrency, *entry, margin) for entry in measured.items()]
        return sorted(rows, key=lambda row: -row.tokens_per_second.value)

    def _row(self, concurrency: int, setting: Setting, turns: list[Turn], margin: float) -> Row:
        def widened(estimate: Estimate) -> Estimate:
            value, factor = estimate.value, math.exp(margin / math.sqrt(len(turns)))
            return Estimate(
                value, min(estimate.low, value / factor), max(estimate.high, value * factor)
            )

        steps = [step for turn in turns for step in turn]
        requests, tokens, seconds = zip(*steps, strict=True)
        waits, most = self.waits[concurrency, setting.length], setting.length
        # A request's steps go together, and their spread between requests is not known.
        rate = (sum(tokens) / sum(requests) - 1) / max(most, 1)
        rates = proportion(max(rate, 0), max(len(self.prompts[concurrency]), 1))
        return Row(
            concurrency,
            setting,
            len(turns),
            Estimate(*(1 + most * part for part in rates)),
            widened(_ratio(tokens, seconds)),
            widened(_ratio([step.seconds * step.requests for step in steps], tokens)),
            _ratio(waits, [1] * len(waits)) if len(waits) > 2 else None,
        )


def _margin_of_one_turn(turns_by_setting: list[list[Turn]]) -> float:
    """Returns the margin of error in the log of one turn's speed, pooled over settings.

    The unit is a turn because its steps share the machine's state. Each setting has a chance to
    win by luck, so the margin grows with their number.
    """
    squares, freedom = 0.0, 0
    for turns in turns_by_setting:
        speeds = [
            math.log(sum(step.tokens for step in turn) / sum(step.seconds for step in turn))
            for turn in turns
        ]
        squares += statistics.pvariance(speeds) * len(speeds)
        freedom += len(speeds) - 1
    return students_t(freedom, among=max(len(turns_by_setting) - 1, 1)) * math.sqrt(
        squares / freedom
    )


def _ratio(amounts: Sequence[float], bases: Sequence[float]) -> Estimate:
    """Estimates the ratio of the two sums, taking the pairs as independent."""
    count, value = len(amounts), sum(amounts) / sum(bases)
    squares = sum((amount - value * base) ** 2 for amount, base in zip(amounts, bases, strict=True))
    margin = students_t(count - 1) * math.sqrt(squares * count / (count - 1)) / sum(bases)
    return Estimate(value, max(value - margin, 0.0), value + margin)
