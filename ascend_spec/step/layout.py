"""Which rows of the logits belong to which request."""

from functools import cached_property

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ascend_spec.batch import upload


class RowLayout:
    """A request has one row for each draft and then its bonus row, and the next request follows.

    `width` is the number of tokens that a step returns for each request: by default, the most rows.
    """

    def __init__(self, row_counts: ArrayLike, device: torch.device, width: int = 0) -> None:
        self.counts, self._device = np.asarray(row_counts), device
        self.size, self.num_rows = len(self.counts), int(self.counts.sum())
        self.width = width or int(self.counts.max())
        self.uniform = self.num_rows == self.size * self.width

    @cached_property
    def starts(self) -> np.ndarray:
        return self.counts.cumsum() - self.counts

    @cached_property
    def bounds(self) -> Tensor:
        """[B + 1], on the device."""
        return upload([*self.starts, self.num_rows], self._device)

    def by_request(self, rows: Tensor) -> Tensor:
        """[rows, ...] -> [B, width, ...]. A request with fewer rows repeats its last."""
        return self._table(rows, self.starts, self.counts, self.width)

    def drafts_by_request(self, drafts: Tensor) -> Tensor:
        """[drafts, ...] -> [B, width - 1, ...]. Entries past a request's count mean nothing."""
        starts = self.starts - np.arange(self.size)
        return self._table(drafts, starts, self.counts - 1, self.width - 1)

    def _table(self, values: Tensor, starts: np.ndarray, counts: np.ndarray, width: int) -> Tensor:
        if self.uniform:
            return values.view(self.size, width, *values.shape[1:])
        index = starts[:, None] + np.minimum(np.arange(width), counts[:, None] - 1)
        return values[upload(index.clip(min=0), self._device)]
