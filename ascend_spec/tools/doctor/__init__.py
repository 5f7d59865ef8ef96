"""Checks whether the set-up is right: `ascend-spec doctor`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

NEVER_RUN = "never run"


@dataclass(frozen=True)
class Finding:
    outcome: Literal["ok", "warning", "problem"]
    topic: str
    detail: str  # With the remedy, unless all is well.


def verdict_of(findings: Sequence[Finding]) -> Finding:
    """Returns the last line, which counts the problems and the features that were never run."""
    problems = sum(finding.outcome == "problem" for finding in findings)
    untested = sum(len(found.detail.split(", ")) for found in findings if found.topic == NEVER_RUN)
    counts = f"problems: {problems}; features never run: {untested}"
    if problems:
        return Finding("problem", "verdict", f"not ready ({counts})")
    if untested:
        advice = "Try the command with `ascend-spec qualify`"
        return Finding("warning", "verdict", f"untried ({counts}). {advice}")
    return Finding("ok", "verdict", f"nothing stands in the way ({counts})")
