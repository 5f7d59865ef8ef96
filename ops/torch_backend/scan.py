"""Reduces the rows of logits to a few statistics for each row and for each tile."""

from functools import cached_property

import torch
from torch import Tensor

from ascend_spec.ops.interface import FLOAT32_MAX
from ascend_spec.ops.torch_backend import filters, tiles
from ascend_spec.ops.torch_backend.rows import RowParams, Softmax


class Scan:
    """Holds the statistics of rows of logits. All but the maxima are computed on first use."""

    def __init__(self, logits: Tensor, params: RowParams) -> None:
        self.logits, self._params = logits, params
        self._tile_maxima = tiles.per_tile(torch.amax, logits).float()
        self.max_logit = self._tile_maxima.amax(1)  # NaN for a row that holds one.

    @cached_property
    def best(self) -> Tensor:
        """Returns the greedy token of each row, as [rows]."""
        return tiles.argmax(self.logits, self._tile_maxima)

    @property
    def softmax(self) -> Softmax:
        return self._weighed[0]

    def masses_of(self, rows: Tensor | None) -> Tensor:
        """Returns the mass that the filters keep in each tile of `rows`, or of all rows if None."""
        softmax, at_hand = self._weighed
        if at_hand is not None:
            return at_hand if rows is None else at_hand[rows]

        def masses(chunk: slice) -> list[Tensor]:
            at = chunk if rows is None else rows[chunk]
            return [tiles.per_tile(torch.sum, softmax[at].weights(self.logits[at]))]

        count = len(self.logits if rows is None else rows)
        return tiles.by_chunk(masses, count, self.logits.shape[1])[0]

    @cached_property
    def _weighed(self) -> tuple[Softmax, Tensor | None]:
        max_logit, params = self.max_logit[:, None].clamp(-FLOAT32_MAX, FLOAT32_MAX), self._params
        threshold, sum_exp, masses = filters.apply(
            self.logits, self._tile_maxima, max_logit, params
        )
        table = torch.cat([max_logit, threshold, sum_exp, params.temperature], dim=1)
        return Softmax(table, params.filtered), masses
