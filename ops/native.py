"""Does parts of the kernels' work with torch's own operators, for a device where those are faster.

`max` gives the kernels' tokens exactly. A threshold's sums may round otherwise.
"""

import math
from collections.abc import Collection, Mapping
from typing import Literal

import torch
from torch import Tensor

from ascend_spec.ops.torch_backend.rows import RowParams
from ascend_spec.ops.torch_backend.stats import row_stats

Job = Literal["argmax", "small top-k", "deep cut"]
NativeRows = Mapping[Job, Collection[int]]
"""For each job, those of `TIMED_ROWS` at which the operators are faster."""

TIMED_ROWS = (4, 64, 512)


def is_native(chosen: NativeRows, job: Job, num_rows: int) -> bool:
    """Returns the choice at the timed size that is nearest to `num_rows`."""
    if not (sizes := chosen.get(job)):
        return False
    return min(TIMED_ROWS, key=lambda timed: abs(math.log(timed / num_rows))) in sizes


def filter_rows(logits: Tensor, params: RowParams, width: int, fill: float) -> Tensor:
    """Returns [rows, width] with each row's summary first, found by `topk` or by `sort`."""
    summaries = row_stats(logits, params).summaries()
    return torch.nn.functional.pad(summaries, (0, width - summaries.shape[1]), value=fill)
