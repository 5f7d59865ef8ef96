"""Checks whether the set-up is right: `ascend-spec doctor`."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    outcome: Literal["ok", "warning", "problem"]
    topic: str
    detail: str  # With the remedy, unless all is well.
