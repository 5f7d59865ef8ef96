"""Describes rows of logits: their requests, their parameters and their distributions."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ascend_spec.ops.interface import GREEDY_BELOW, Batch, Hints
from ascend_spec.ops.torch_backend.tiles import indices

Index = Tensor | slice | tuple[Tensor | slice, Tensor | slice]


class RowTable:
    """Moves values between rows and [B, rows_per_req].

    Without `bounds`, every request has `rows_per_req` rows.
    """

    def __init__(
        self, logits: Tensor, bounds: Tensor | None, num_reqs: int, rows_per_req: int
    ) -> None:
        self.steps = indices(rows_per_req, logits.device)
        self.indices = indices(len(logits), logits.device)
        self.counts: Tensor | None = None  # [B, 1], if they may differ; 0 for bad bounds.
        if bounds is None:
            self.rows, self.owners = (
                self.indices.view(num_reqs, rows_per_req),
                self.indices // rows_per_req,
            )
            return
        starts, ends = bounds[:-1, None].long(), bounds[1:, None].long()
        counts = ends - starts
        self.counts = counts.masked_fill_(
            (starts < 0) | (ends > len(logits)) | (counts > rows_per_req), 0
        )
        self.rows = (starts + self.steps).clamp_(0, len(logits) - 1)
        self.owners = torch.searchsorted(ends[:, 0], self.indices, right=True).clamp_(
            max=num_reqs - 1
        )

    def of(self, by_row: Tensor) -> Tensor:
        """Regroups [rows, ...] as [B, rows_per_req, ...].

        Entries past a request's count mean nothing.
        """
        return by_row.unflatten(0, self.rows.shape) if self.counts is None else by_row[self.rows]


@dataclass(frozen=True, eq=False)
class RowParams:
    """Holds the sampling parameters as [rows, 1] columns. Greedy rows have a temperature of 1."""

    temperature: Tensor
    top_k: Tensor | None
    top_p: Tensor | None
    min_p: Tensor | None
    hints: Hints

    @classmethod
    def of(cls, batch: Batch) -> "RowParams":
        temperature = batch.temperature
        if not batch.hints.none_greedy:
            temperature = temperature.masked_fill(temperature < GREEDY_BELOW, 1.0)
        params = cls(temperature, batch.top_k, batch.top_p, batch.min_p, batch.hints)
        return params[:, None]

    def __getitem__(self, rows: Tensor | slice | tuple[slice, None]) -> "RowParams":
        def take(column: Tensor | None) -> Tensor | None:
            return None if column is None else column[rows]

        return replace(
            self,
            temperature=self.temperature[rows],
            top_k=take(self.top_k),
            top_p=take(self.top_p),
            min_p=take(self.min_p),
        )

    @property
    def filtered(self) -> bool:
        return not (self.top_k is None and self.top_p is None and self.min_p is None)


@dataclass(frozen=True, eq=False)
class Softmax:
    """Turns rows of logits into probabilities. It is one table, so that one launch picks rows."""

    table: Tensor  # [..., 4]: max_logit (finite), threshold, sum_exp, temperature
    filtered: bool

    def __getitem__(self, rows: Index) -> "Softmax":
        return Softmax(self.table[rows], self.filtered)

    @property
    def sum_exp(self) -> Tensor:
        return self.table[..., 2:3]

    def weights(self, logits: Tensor) -> Tensor:
        max_logit, threshold, _, temperature = self.table.split(1, dim=-1)
        return weights(logits, max_logit, temperature, threshold if self.filtered else None)


def weights(
    logits: Tensor, finite_max: Tensor, temperature: Tensor, threshold: Tensor | None
) -> Tensor:
    """Returns exp((x - max_logit) / T) in a new fp32 tensor, with 0 below the threshold."""
    # With a finite maximum, -inf gives 0 and the clamp gives every +inf a weight of 1.
    weight = (logits - finite_max).clamp_(max=0).div_(temperature).exp_()
    return weight if threshold is None else weight.masked_fill_(logits < threshold, 0)
