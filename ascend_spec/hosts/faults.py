"""What the device tells the scheduler with each step's tokens, at no sync of its own.

It travels in the host's field for NaN counts, as one integer per request: the request's fault in
the low bits, and above them, for any one request, the batch's count of drafts that held NaN.
"""

import torch
from torch import Tensor

from ascend_spec.ops.interface import Fault

CAUSES = {
    Fault.ALL_MASKED: "every token was masked, so none could be drawn",
    Fault.NAN: "the target model's logits held NaN",
    Fault.BAD_PARAMETER: "a sampling parameter was out of range",
}
PER_NAN_DRAFT = max(Fault) + 1


def nan_rows(logits: Tensor) -> Tensor:
    return logits.amax(1).isnan()


def faults_of_nan_rows(has_nan: Tensor, bounds: Tensor) -> Tensor:
    """[rows] flags and the requests' [B + 1] row bounds -> [B] faults."""
    before = torch.nn.functional.pad(has_nan.float().cumsum(0), (1, 0))[bounds.long()]
    return (before[1:] > before[:-1]).int() * Fault.NAN


class NanDrafts:
    """Counts the drafts whose hidden state held NaN. They cost acceptance, and never exactness."""

    def __init__(self, max_rows: int, device: torch.device) -> None:
        self._sums = torch.zeros(max_rows, dtype=torch.float32, device=device)
        self._num_requests = 0

    def watch(self, hidden_states: Tensor) -> None:
        """Rows are in batch order, with any padding last."""
        own = hidden_states[: len(self._sums)]
        self._sums[: len(own)].add_(own.sum(1, dtype=torch.float32))

    def add_to(self, faults: Tensor) -> None:
        """Add the count of the step before, in place."""
        count = self._sums[: self._num_requests].isnan().sum(dtype=faults.dtype)
        faults[0].add_(count, alpha=PER_NAN_DRAFT)
        self._sums.zero_()
        self._num_requests = len(faults)
