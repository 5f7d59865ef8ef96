"""Does parts of the kernels' work with torch's own operators, for a device where those are faster.

`max` gives the kernels' tokens exactly. A threshold's sums may round otherwise.
"""

import math
from collections.abc import Collection, Mapping
from typing import Literal

Job = Literal["argmax", "small top-k", "deep cut"]
NativeRows = Mapping[Job, Collection[int]]
"""For each job, those of `TIMED_ROWS` at which the operators are faster."""

TIMED_ROWS = (4, 64, 512)


def is_native(chosen: NativeRows, job: Job, num_rows: int) -> bool:
    """Returns the choice at the timed size that is nearest to `num_rows`."""
    if not (sizes := chosen.get(job)):
        return False
    return min(TIMED_ROWS, key=lambda timed: abs(math.log(timed / num_rows))) in sizes
