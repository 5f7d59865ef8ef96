"""Holds an audit's result, and renders it as JSON and as text."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from ascend_spec.tools.text import printable, table

FORMAT_VERSION = 1
_EMULATED = "The device was emulated, so this says nothing about an NPU."


@dataclass(frozen=True)
class Check:
    name: str
    outcome: Literal["ok", "biased", "warning"]
    detail: str


@dataclass(frozen=True)
class Frequency:
    event: str
    trials: int
    intended: float
    observed: float


@dataclass
class Findings:
    subject: str
    checks: list[Check] = field(default_factory=list)
    frequencies: list[Frequency] = field(default_factory=list)
    smallest_visible_bias: float = 1.0
    notes: list[str] = field(default_factory=list)
    complete: bool = False
    emulated: bool = False
    sensitivity: float = 0.05  # The bias that a run must be able to see, to be called unbiased.

    @property
    def verdict(self) -> str:
        if any(check.outcome == "biased" for check in self.checks):
            return "biased"
        if not self.complete:
            return "unfinished"
        return "unbiased" if self.smallest_visible_bias <= self.sensitivity else "inconclusive"

    def to_json(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, "verdict": self.verdict, **asdict(self)}

    def render(self) -> str:
        rows = [
            [found.event, str(found.trials), f"{found.intended:.3f}", f"{found.observed:.3f}"]
            for found in self.frequencies
        ]
        checks = [
            f"{check.outcome:8}{check.name}: {printable(check.detail)}" for check in self.checks
        ]
        closing = [
            *self.notes,
            *([_EMULATED] if self.emulated else []),
            f"The smallest bias that this run could have seen is {self.smallest_visible_bias:.3f}.",
            f"Verdict: {self.verdict}.",
        ]
        if self.verdict == "inconclusive":
            factor = math.ceil((self.smallest_visible_bias / self.sensitivity) ** 2)
            closing.append(
                f"No bias was seen, but to rule out one of {self.sensitivity:g} takes about "
                f"{factor} times the tokens. Raise --seconds, or with --url, --tokens."
            )
        frequencies = table([["event", "trials", "intended", "observed"], *rows])
        return "\n\n".join(
            [printable(self.subject), frequencies, *map("\n".join, (checks, closing))]
        )
