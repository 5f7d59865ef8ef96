"""Verifies draft tokens against the target model's logits."""

from typing import Any

import torch
from torch import Tensor

from ascend_spec.ops.interface import Backend, Batch, DraftDistributions, VerifyResult
from ascend_spec.ops.noise import MAX_DRAFTS
from ascend_spec.ops.torch_backend import TorchBackend
from ascend_spec.sampling.batch import SamplingBatch, check_batch
from ascend_spec.sampling.checks import INDEX_DTYPES, check_logits, check_tensor, check_values


def verify(
    target_logits: Tensor,
    draft_token_ids: Tensor,
    batch: SamplingBatch,
    *,
    draft_logits: Tensor | None = None,
    cu_num_logits: Tensor | None = None,
    backend: Backend | None = None,
) -> VerifyResult:
    """Keeps a prefix of each request's drafts and draws one more token.

    The emitted tokens have the distribution that the target alone would give. No argument is
    modified, and nothing on a device is read on the CPU.

    Args:
        target_logits: [B, K + 1, V], or [rows, V] with `cu_num_logits`.
        draft_token_ids: [B, K]; -1 means no draft from there on. K may be 0.
        draft_logits: [B, K, V], as given to `sample_draft`; None for deterministic drafts.
        cu_num_logits: [B + 1]; a request's rows are contiguous, with its bonus row last.
        backend: the torch back end by default.

    Returns:
        A `VerifyResult`. `token_ids` [B, K + 1] holds each request's accepted drafts, then one
        recovered or bonus token, then -1. `num_accepted` [B] counts those drafts. Where `failed`
        [B] is set, the row holds only -1 and `fault` [B] gives the `Fault`.

    Example:
        >>> zero = torch.tensor([0])
        >>> greedy = SamplingBatch(temperature=torch.tensor([0.0]), seeds=zero, positions=zero)
        >>> target_logits = torch.eye(4)[None, [2, 1, 3]]  # The target would say 2, 1, 3.
        >>> result = verify(target_logits, torch.tensor([[2, 0]]), greedy)
        >>> result.token_ids, result.num_accepted
        (tensor([[ 2,  1, -1]]), tensor([1]))
    """
    check_batch(batch)
    num_reqs, device = len(batch), batch.temperature.device
    check_tensor("draft_token_ids", draft_token_ids, [num_reqs, "K"], INDEX_DTYPES, device)
    max_drafts = draft_token_ids.shape[1]
    if max_drafts > MAX_DRAFTS:
        raise ValueError(f"draft_token_ids may hold {MAX_DRAFTS} drafts each, got {max_drafts}")
    if device.type == "cpu":
        check_values("draft_token_ids", draft_token_ids, draft_token_ids >= -1, "at least -1")
    if cu_num_logits is None:
        check_logits("target_logits", target_logits, [num_reqs, max_drafts + 1, "V"], device)
        target_logits = target_logits.flatten(0, 1)
    else:
        check_logits("target_logits", target_logits, ["rows", "V"], device)
        _check_row_bounds(cu_num_logits, target_logits.shape[0], draft_token_ids)
    if draft_logits is not None:
        shape = [num_reqs, max_drafts, target_logits.shape[1]]
        check_logits("draft_logits", draft_logits, shape, device)
    if num_reqs == 0:
        none = batch.seeds.clone()
        return VerifyResult(none.view(0, max_drafts + 1), none, none.bool(), none.int())

    backend = backend or TorchBackend()
    q = None
    if draft_logits is not None and _reads_q(draft_token_ids, batch):
        draft_logits = draft_logits.detach()
        slots = torch.arange(num_reqs, device=device)
        q = DraftDistributions(draft_logits, backend.summarise(draft_logits, batch), slots)
    return verify_rows(target_logits.detach(), cu_num_logits, draft_token_ids, batch, q, backend)


def verify_rows(
    logits: Tensor,  # [rows, V]
    cu_num_logits: Tensor | None,
    draft_token_ids: Tensor,
    batch: Batch,
    q: DraftDistributions | None,
    backend: Backend,
    **serving: Any,  # The further arguments of `Backend.verify`.
) -> VerifyResult:
    """Does what `verify` does, without its checks. Serving calls it with the q from drafting."""
    q = q if q is not None and _reads_q(draft_token_ids, batch) else None
    return backend.verify(logits, cu_num_logits, draft_token_ids, batch, q, **serving)


def _reads_q(draft_token_ids: Tensor, batch: Batch) -> bool:
    return draft_token_ids.shape[1] > 0 and batch.method != "coupled" and not batch.hints.all_greedy


def _check_row_bounds(cu_num_logits: Tensor, num_rows: int, draft_token_ids: Tensor) -> None:
    num_reqs, max_drafts = draft_token_ids.shape
    check_tensor(
        "cu_num_logits", cu_num_logits, [num_reqs + 1], INDEX_DTYPES, draft_token_ids.device
    )
    if num_rows < num_reqs:
        raise ValueError(
            f"target_logits needs a row for each of {num_reqs} requests, got {num_rows}"
        )
    if cu_num_logits.is_cpu:
        inside = (cu_num_logits >= 0) & (cu_num_logits <= num_rows)
        check_values("cu_num_logits", cu_num_logits, inside, f"between 0 and {num_rows}")
        counts = cu_num_logits.diff()
        fitting = (counts >= 1) & (counts <= max_drafts + 1)
        check_values("cu_num_logits", counts, fitting, f"rising in steps of 1 to {max_drafts + 1}")
