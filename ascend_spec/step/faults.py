"""Finds NaN in the target's logits and in the drafter, without a sync."""

import torch
from torch import Tensor

from ascend_spec.ops.interface import Fault
from ascend_spec.ops.torch_backend.forms import aten_sum


def nan_rows(logits: Tensor) -> Tensor:
    return logits.amax(1).isnan()


def faults_of_nan_rows(has_nan: Tensor, bounds: Tensor) -> Tensor:
    """Returns [B] faults, given a NaN flag for each row and the requests' [B + 1] row bounds."""
    before = torch.nn.functional.pad(has_nan.float().cumsum(0), (1, 0))[bounds.long()]
    return (before[1:] > before[:-1]).int() * Fault.NAN


class NanDrafts:
    """Notes the requests whose drafts held NaN. That costs acceptance, and never exactness."""

    def __init__(self, max_requests: int, device: torch.device) -> None:
        self._sums = torch.zeros(max_requests, dtype=torch.float32, device=device)
        self._num_drafting = 0

    def watch(self, hidden_states: Tensor) -> None:
        """Notes any NaN in the drafter's hidden states. Rows are in batch order, padding last."""
        watched = hidden_states[: len(self._sums)].flatten(1)  # DeepSeek-V4's have streams.
        self._sums[: len(watched)].add_(aten_sum(watched, [1], dtype=torch.float32))

    def so_far(self) -> Tensor:
        return self._sums[: self._num_drafting].isnan()

    @torch.inference_mode()
    def take(self, num_drafting_next: int) -> Tensor:
        """Returns a NaN flag for each request that drafted since the last call, and resets them."""
        flags = self.so_far()
        self._sums.zero_()
        self._num_drafting = num_drafting_next
        return flags
