"""Prepares each request's masks, bias, thinking budget and penalties, in vLLM's order.

The back end applies the penalties. The rest goes into an fp32 copy of that request's rows.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ascend_spec.ops.interface import EditColumn, Edits
from ascend_spec.ops.torch_backend.forms import store
from ascend_spec.sampling.batch import upload
from ascend_spec.step import logit_masks
from ascend_spec.step.edit_table import EditTable, completed, rows_to_copy
from ascend_spec.step.histories import HistoryTable
from ascend_spec.step.inputs import StepInputs
from ascend_spec.step.requests import RequestBatch
from ascend_spec.step.token_lists import TokenLists


class Editor:
    """Makes a step's `Edits` from the token histories and lists that its requests hold."""

    def __init__(self) -> None:
        self._histories, self._table = HistoryTable(), EditTable()
        self._lists: TokenLists | None = None

    def __call__(self, inputs: StepInputs, logits: Tensor) -> Edits | None:
        batch, histories, slots = inputs.requests, None, {}
        if batch.penalised:
            requests = [batch.requests[index] for index in batch.penalised]
            histories, places = self._histories.update(requests, batch.vocab, batch.device)
            slots = dict(zip(batch.penalised, places, strict=True))
        else:
            self._histories.clear()
        stopped = batch.with_min_tokens if _is_any_short_of_min_tokens(batch) else []
        forced = _ends_of_thinking(inputs) if batch.budgeted else []
        copied = sorted(
            {*batch.restricted, *batch.with_bad_words, *stopped, *batch.biased}
            | {owner for owner, _, _ in forced}
        )
        if not (copied or slots):
            return None
        edits = self._table.of(batch, inputs.layout, copied, slots)
        if not copied:
            return completed(edits, histories, None, None)

        if self._lists is None or self._lists.batch is not batch:
            self._lists = TokenLists(batch)
        rows, has_nan = rows_to_copy(logits, edits)
        copies = rows.to(torch.float32, copy=rows is logits, memory_format=torch.contiguous_format)
        lists = _ListEdits(self._lists, inputs, edits, copies)
        for edit, owners in (
            (lists.keep_allowed, batch.restricted),
            (lists.ban_bad_words, batch.with_bad_words),
            (lists.ban_early_stops, stopped),
            (lists.add_bias, batch.biased),
        ):
            if owners:
                edit()
        if forced:
            lists.force(forced)
        return completed(edits, histories, copies, has_nan)


def _is_any_short_of_min_tokens(batch: RequestBatch) -> bool:
    """Returns whether any request may still be short of its `min_tokens`.

    The host's count may run ahead of the device's, which makes the final decision.
    """
    return bool(batch.with_min_tokens) and any(
        len(request.output_token_ids) - batch.max_unconfirmed_tokens < request.min_tokens
        for request in (batch.requests[index] for index in batch.with_min_tokens)
    )


def _ends_of_thinking(inputs: StepInputs) -> list[tuple[int, int, int]]:
    """Returns the request, step and token of each row that must end a request's thinking."""
    forced, drafts = [], None
    for owner in inputs.requests.budgeted:
        request, count = inputs.requests.requests[owner], inputs.layout.counts[owner] - 1
        assert request.thinking is not None
        request.thinking.read(request.prompt_token_ids, request.output_token_ids)
        if request.thinking.may_run_out_within(count):
            drafts = drafts or inputs.drafts.tolist()  # Only such a step waits for the device.
            tokens = request.thinking.forced_tokens(drafts[owner][:count])
            forced += [(owner, step, token) for step, token in tokens.items()]
    return forced


@dataclass(frozen=True, eq=False)
class _ListEdits:
    """Applies the requests' lists of tokens to the copied rows, in place."""

    lists: TokenLists
    inputs: StepInputs
    edits: Edits
    copies: Tensor

    def keep_allowed(self) -> None:
        flat, at = self.copies.view(-1), self._index(*self.lists.allowed)
        kept = flat[at]
        rows = self._rows[upload(self.lists.batch.restricted, flat.device)].flatten()
        store(self.copies, rows, flat.new_full((), -torch.inf))
        store(flat, at, kept)

    def ban_bad_words(self) -> None:
        (owners, last_tokens, ends), prefixes = self.lists.bad_words
        complete = logit_masks.completes_prefix(
            self.lists.recent_tokens(), ends, self.inputs.drafts, owners, self._steps, prefixes
        )
        logit_masks.ban(self.copies.view(-1), self._index(owners, last_tokens), complete)

    def ban_early_stops(self) -> None:
        owners, token_ids, first_allowed = self.lists.early_stops
        too_early = (self.inputs.positions[:, None] + self._steps)[owners] < first_allowed[:, None]
        logit_masks.ban(self.copies.view(-1), self._index(owners, token_ids), too_early)

    def add_bias(self) -> None:
        (owners, token_ids), values = self.lists.biases
        flat, at = self.copies.view(-1), self._index(owners, token_ids)
        store(flat, at, flat[at].add_(values[:, None]))

    def force(self, forced: list[tuple[int, int, int]]) -> None:
        owners, steps, token_ids = upload(np.transpose(forced), self.copies.device)
        flat, rows = self.copies.view(-1), self._rows[owners, steps]
        store(self.copies, rows, flat.new_full((), -torch.inf))
        store(flat, token_ids.add(rows, alpha=self.copies.shape[1]), flat.new_zeros(()))

    @cached_property
    def _steps(self) -> Tensor:
        return upload(self.inputs.layout.steps, self.copies.device)

    @cached_property
    def _rows(self) -> Tensor:
        """Returns each request's rows among the copies, as [B, K + 1].

        A request with fewer rows repeats its last, which is edited alike each time.
        """
        return self.edits.table[:, EditColumn.COPY, None].int() + self._steps

    def _index(self, owners: Tensor, token_ids: Tensor) -> Tensor:
        """Returns where each token stands in its owner's rows of the flat copies, as [N, K + 1]."""
        return (self._rows * self.copies.shape[1])[owners].add_(token_ids[:, None])
