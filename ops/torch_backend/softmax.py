"""Turns logits into weights: probabilities that are not yet divided by their sum."""

from typing import NamedTuple

from torch import Tensor

from ascend_spec.ops.interface import FLOAT32_MAX


class Softmax(NamedTuple):
    """Describes the distributions of some rows. Its tensors broadcast against their logits."""

    finite_max: Tensor
    temperature: Tensor
    threshold: Tensor | None = None

    @classmethod
    def of(
        cls, max_logit: Tensor, temperature: Tensor, threshold: Tensor | None = None
    ) -> "Softmax":
        return cls(max_logit.float().clamp(-FLOAT32_MAX, FLOAT32_MAX), temperature, threshold)

    def above(self, threshold: Tensor | None) -> "Softmax":
        return self._replace(threshold=threshold)

    def weights(self, logits: Tensor) -> Tensor:
        """Returns exp((x - max_logit) / T) in a new fp32 tensor, with 0 below the threshold."""
        # With a finite maximum, -inf gives 0 and the clamp gives every +inf a weight of 1.
        weight = (logits - self.finite_max).clamp_(max=0).div_(self.temperature).exp_()
        return weight if self.threshold is None else weight.masked_fill_(logits < self.threshold, 0)
