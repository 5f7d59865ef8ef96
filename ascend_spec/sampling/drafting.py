"""Samples drafts, and keeps their distributions until they are verified."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from ascend_spec.ops.interface import Backend, DraftDistributions
from ascend_spec.ops.noise import MAX_DRAFTS
from ascend_spec.ops.torch_backend import TorchBackend
from ascend_spec.ops.torch_backend.forms import real, store
from ascend_spec.sampling.batch import SamplingBatch, check_batch
from ascend_spec.sampling.checks import (
    INDEX_DTYPES,
    check_int,
    check_logits,
    check_tensor,
    check_values,
)


def sample_draft(
    draft_logits: Tensor,
    batch: SamplingBatch,
    step: int | Tensor,
    *,
    backend: Backend | None = None,
) -> Tensor:
    """Draw each request's draft at `step` under its own temperature and filters.

    Args:
        draft_logits: [B, V]. Pass the same values to `verify`, with the same batch.
        step: 0..K-1, as an int or a tensor with one entry or one per request.
        backend: the torch back end by default.

    Returns:
        [B] int64 token ids; -1 for a row that holds NaN or only -inf.

    Example:
        >>> zero = torch.tensor([0])
        >>> batch = SamplingBatch(temperature=torch.tensor([1.0]), seeds=zero, positions=zero)
        >>> sample_draft(torch.tensor([[-torch.inf, 0.0, -torch.inf]]), batch, step=0)
        tensor([1])
    """
    check_batch(batch)
    size, device = len(batch), batch.temperature.device
    check_logits("draft_logits", draft_logits, [size, "V"], device)
    if isinstance(step, Tensor):
        step = step.reshape(()) if step.numel() == 1 else step
        check_tensor("step", step, [size] if step.ndim else [], INDEX_DTYPES, device)
        if step.is_cpu:
            in_range = (step >= 0) & (step < MAX_DRAFTS)
            check_values("step", step, in_range, f"between 0 and {MAX_DRAFTS - 1}")
    else:
        check_int("step", step, 0, MAX_DRAFTS - 1)
    if size == 0:
        return batch.seeds.clone()
    return (backend or TorchBackend()).sample_draft(draft_logits.detach(), batch, step)


class DraftCache:
    """Keeps the logits that each request's drafts were drawn from, in a slot that follows it.

    The filters' threshold is stored too, so the verifier uses exactly the q of the draw. A request
    without a slot is verified as if its drafts were deterministic, which is exact for any draft.
    """

    def __init__(
        self, capacity: int, num_drafts: int, vocab: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        # One slot more takes the rows of a padded batch; it never holds a distribution.
        self.spare_slot = capacity
        self.logits = torch.zeros(capacity + 1, num_drafts, vocab, dtype=dtype, device=device)
        self._summaries = torch.zeros(
            capacity + 1, num_drafts, 3, dtype=torch.float32, device=device
        )
        self._free = list(range(capacity))
        self._slots: OrderedDict[str, int] = OrderedDict()

    def assign(self, request_ids: Sequence[str]) -> list[int]:
        """Returns slots for requests about to draft. When full, it evicts the longest idle."""
        for request_id in request_ids:
            if request_id in self._slots:
                self._slots.move_to_end(request_id)
        for request_id in request_ids:
            if request_id not in self._slots:
                slot = self._free.pop() if self._free else self._slots.popitem(last=False)[1]
                self._slots[request_id] = slot
        return self.find(request_ids)

    def admit(self, request_ids: Sequence[str], others: Iterable[str]) -> list[str]:
        """Gives slots to as many as fit, and returns the rest. `others` lose theirs.

        Those that have a slot keep it.
        """
        self.release(others)
        holders_last = sorted(request_ids, key=self._slots.__contains__)
        self.assign(holders_last[-self.spare_slot :])
        return holders_last[: -self.spare_slot]

    def find(self, request_ids: Sequence[str]) -> list[int]:
        return [self._slots.get(request_id, self.spare_slot) for request_id in request_ids]

    def release(self, request_ids: Iterable[str]) -> None:
        for request_id in request_ids:
            if request_id in self._slots:
                self._free.append(self._slots.pop(request_id))

    def forget(self, slots: Tensor) -> None:
        """Makes the drafts of these slots count as not sampled, until they are drawn again."""
        store(self._summaries, slots, real(0.0, slots.device))

    def forget_from(self, slots: Tensor, step: int, wholly: Tensor | None) -> None:
        """Does the same for the drafts from `step` on, and for all where `wholly` [B] is 1."""
        if step < self._summaries.shape[1] or wholly is not None:
            summaries = self._summaries[slots]
            summaries[:, step:].zero_()
            if wholly is not None:
                summaries.masked_fill_(wholly[:, None, None] > 0, 0)
            store(self._summaries, slots, summaries)

    def distributions(self, slots: Tensor) -> DraftDistributions:
        return DraftDistributions(self.logits, self._summaries, slots)
