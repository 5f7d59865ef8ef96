"""`ascend-spec doctor`: is the set-up right?"""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    outcome: Literal["ok", "warning", "problem"]
    topic: str
    detail: str  # With the remedy, unless all is well.
