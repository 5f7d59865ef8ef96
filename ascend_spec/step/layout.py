"""Says which rows of the logits belong to which request."""

from collections.abc import Iterable
from functools import cached_property, lru_cache

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ascend_spec.sampling.batch import upload


class RowLayout:
    """Maps requests to rows. Each has one row for each draft and then its bonus row.

    `rows_per_req` is the number of tokens that a step returns for each. By default it is the most
    rows that any request has.
    """

    def __init__(self, row_counts: ArrayLike, device: torch.device, rows_per_req: int = 0) -> None:
        self.counts, self._device = np.asarray(row_counts), device
        self.num_reqs, self.num_rows = len(self.counts), int(self.counts.sum())
        self.rows_per_req = rows_per_req or int(self.counts.max())
        self.uniform = self.num_rows == self.num_reqs * self.rows_per_req

    @cached_property
    def starts(self) -> np.ndarray:
        return self.counts.cumsum() - self.counts

    @cached_property
    def steps(self) -> np.ndarray:
        """Returns how many drafts precede each row, as [B, rows_per_req].

        A request with fewer rows repeats its last.
        """
        return np.minimum(np.arange(self.rows_per_req), self.counts[:, None] - 1)

    @cached_property
    def bounds(self) -> Tensor:
        """Returns the requests' [B + 1] row bounds, on the device."""
        return upload([*self.starts, self.num_rows], self._device)

    def by_request(self, rows: Tensor) -> Tensor:
        """Regroups [rows, ...] as [B, rows_per_req, ...]. A shorter request repeats its last."""
        return (
            rows.view(self.num_reqs, self.rows_per_req, *rows.shape[1:])
            if self.uniform
            else rows[self._at]
        )

    def drafts_by_request(self, drafts: Tensor) -> Tensor:
        """Regroups [drafts, ...] as [B, rows_per_req - 1, ...].

        Entries past a request's count mean nothing.
        """
        if self.uniform:
            return drafts.view(self.num_reqs, self.rows_per_req - 1, *drafts.shape[1:])
        return drafts[self._drafts_at]

    @cached_property
    def _at(self) -> Tensor:
        return upload(self.starts[:, None] + self.steps, self._device)

    @cached_property
    def _drafts_at(self) -> Tensor:
        index = (self.starts - np.arange(self.num_reqs))[:, None] + self.steps[:, 1:] - 1
        return upload(index.clip(min=0), self._device)


class DeviceRowLayout(RowLayout):
    """Is a layout that only the device knows, as under the host's adaptive verification.

    Reading `counts` waits for the device. Only edits and processed logprobs need that.
    """

    def __init__(self, bounds: Tensor, num_rows: int, rows_per_req: int) -> None:
        self._bounds, self._device, self.uniform = bounds.long(), bounds.device, False
        self.num_reqs, self.num_rows, self.rows_per_req = len(bounds) - 1, num_rows, rows_per_req

    @cached_property
    def counts(self) -> np.ndarray:  # type: ignore[override]
        return np.diff(self._bounds.cpu().numpy())

    @cached_property
    def bounds(self) -> Tensor:
        return self._bounds

    @cached_property
    def _at(self) -> Tensor:
        rows = self._bounds[:-1, None] + torch.arange(self.rows_per_req, device=self._device)
        return rows.minimum(self._bounds[1:, None] - 1)


def layout_of(row_counts: Iterable[int], device: torch.device, rows_per_req: int = 0) -> RowLayout:
    """Returns a cached layout. Most steps repeat the one before, and so reuse its uploads."""
    return _recent_layouts(tuple(row_counts), device, rows_per_req)


_recent_layouts = lru_cache(maxsize=8)(RowLayout)
