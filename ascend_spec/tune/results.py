"""What was measured of each setting, and the estimates that follow. Intervals are at 95%."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ascend_spec.acceptance.counts import Z_95, Estimate

FEWEST_STEPS = 4
ARGMAX = "argmax"


class Setting(NamedTuple):
    length: int
    drafts: str  # `ARGMAX`, under which the rules are alike, or the rule for sampled drafts.


class Step(NamedTuple):
    requests: int
    tokens: int
    seconds: float


@dataclass(frozen=True)
class Row:
    concurrency: int
    setting: Setting
    steps: int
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
    steps: dict[int, dict[Setting, list[Step]]] = field(default_factory=dict)
    waits: dict[tuple[int, int], list[float]] = field(default_factory=lambda: defaultdict(list))

    def ranked(self, concurrency: int) -> list[Row]:
        """The fastest first. A setting with too few steps has no row."""
        rows = [
            self._row(concurrency, setting, steps)
            for setting, steps in self.steps[concurrency].items()
            if len(steps) >= FEWEST_STEPS
        ]
        return sorted(rows, key=lambda row: -row.tokens_per_second.value)

    def _row(self, concurrency: int, setting: Setting, steps: list[Step]) -> Row:
        requests, tokens, seconds = zip(*steps, strict=True)
        waits, length = self.waits[concurrency, setting.length], _ratio(tokens, requests)
        return Row(
            concurrency,
            setting,
            len(steps),
            Estimate(length.value, max(length.low, 1), min(length.high, setting.length + 1)),
            _ratio(tokens, seconds),
            _ratio([step.seconds * step.requests for step in steps], tokens),
            _ratio(waits, [1] * len(waits)) if len(waits) > 2 else None,
        )


def _ratio(amounts: Sequence[float], bases: Sequence[float]) -> Estimate:
    """Of their sums, taking the pairs as independent."""
    count, value = len(amounts), sum(amounts) / sum(bases)
    squares = sum((amount - value * base) ** 2 for amount, base in zip(amounts, bases, strict=True))
    margin = _students_t(count - 1) * math.sqrt(squares * count / (count - 1)) / sum(bases)
    return Estimate(value, max(value - margin, 0.0), value + margin)


def _students_t(freedom: int) -> float:
    """Its 97.5% point, by Fisher's expansion: within 4% from two degrees of freedom on."""
    z = Z_95
    terms = (z**3 + z) / 4, (5 * z**5 + 16 * z**3 + 3 * z) / 96, (3 * z**7 + 19 * z**5) / 384
    return z + sum(term / freedom**power for power, term in enumerate(terms, start=1))
