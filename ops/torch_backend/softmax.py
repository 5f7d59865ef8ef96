"""Turns logits into weights: probabilities that are not yet divided by their sum."""

from typing import NamedTuple

import torch
from torch import Tensor

from ascend_spec.ops.interface import FLOAT32_MAX
from ascend_spec.ops.torch_backend.forms import real


class Softmax(NamedTuple):
    """Describes the distributions of some rows. Its tensors broadcast against their logits."""

    finite_max: Tensor
    temperature: Tensor | None  # None stands for 1.
    threshold: Tensor | None = None

    @classmethod
    def of(cls, max_logit: Tensor, temperature: Tensor | None) -> "Softmax":
        """A row of only -inf gets weights of NaN."""
        return cls(torch.minimum(max_logit, real(FLOAT32_MAX, max_logit.device)), temperature)

    def above(self, threshold: Tensor | None) -> "Softmax":
        return self._replace(threshold=threshold)

    def of_rows(self, rows: slice) -> "Softmax":
        return Softmax(self.finite_max[rows], *(x if x is None else x[rows] for x in self[1:]))

    def weights(self, logits: Tensor, counts_inf: bool = True) -> Tensor:
        """Returns exp((x - max_logit) / T) in a new fp32 tensor, with 0 below the threshold.

        -inf gives 0. +inf gives 1, or without `counts_inf` itself, which saves a pass.
        """
        gaps = logits - self.finite_max
        if counts_inf:
            gaps.clamp_(max=0)
        weight = (gaps if self.temperature is None else gaps.div_(self.temperature)).exp_()
        return weight if self.threshold is None else weight.masked_fill_(logits < self.threshold, 0)
