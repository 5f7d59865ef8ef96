"""Rows of logits with their sampling parameters, and the distributions that they stand for."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ascend_spec.ops.interface import FLOAT32_MAX, GREEDY_BELOW, Batch, Hints


@dataclass(frozen=True, eq=False)
class RowParams:
    """Parameters as [rows, 1] columns. Greedy rows have a temperature of 1."""

    temperature: Tensor
    top_k: Tensor | None
    top_p: Tensor | None
    min_p: Tensor | None
    hints: Hints

    @classmethod
    def of(cls, batch: Batch) -> "RowParams":
        temperature = batch.temperature.masked_fill(batch.temperature < GREEDY_BELOW, 1.0)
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


def weights(logits: Tensor, peak: Tensor, temperature: Tensor, cut: Tensor | None) -> Tensor:
    """Unnormalised probabilities exp((x - peak) / T) in a new fp32 tensor; 0 below the cut."""
    return weigh_in_place(logits.to(torch.float32, copy=True), peak, temperature, cut)


def weigh_in_place(weight: Tensor, peak: Tensor, temperature: Tensor, cut: Tensor | None) -> Tensor:
    # Same-dtype output spares a second cast; out of place, `ge` would make bools.
    kept = None if cut is None else torch.ge(weight, cut, out=torch.empty_like(weight))
    # With a finite peak, -inf gives 0 and the clamp gives every +inf a weight of 1.
    weight.sub_(peak.clamp(-FLOAT32_MAX, FLOAT32_MAX)).clamp_(max=0).div_(temperature).exp_()
    return weight if kept is None else weight.mul_(kept)


def probabilities(logits: Tensor, summary: Tensor, temperature: Tensor, filtered: bool) -> Tensor:
    """[..., N] logits of rows with [..., 3] summaries -> probabilities; 0 if the total is 0."""
    peak, cut, total = summary.split(1, dim=-1)
    scale = torch.where(total > 0, total.reciprocal(), 0.0)
    return weights(logits, peak, temperature, cut if filtered else None).mul_(scale)
