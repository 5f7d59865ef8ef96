"""Applies each request's masks, bias and penalties to its rows, in vLLM's order."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ascend_spec import processors
from ascend_spec.batch import upload
from ascend_spec.step.histories import Histories
from ascend_spec.step.layout import RowLayout
from ascend_spec.step.token_lists import TokenLists


@dataclass(frozen=True, eq=False)
class LogitEdits:
    lists: TokenLists
    histories: Histories
    layout: RowLayout
    drafts: Tensor  # [B, K]
    positions: Tensor  # [B]

    def __call__(self, logits: Tensor) -> Tensor:
        """An edited fp32 copy, or `logits` itself if no request asks for an edit."""
        batch = self.lists.batch
        wanted = [
            (self._keep_allowed, batch.restricted),
            (self._ban_bad_words, batch.with_bad_words),
            (self._ban_early_stops, self._is_any_short_of_min_tokens()),
            (self._add_bias, batch.biased),
            (self._penalise, batch.penalised),
        ]
        if not batch.penalised:
            self.histories.clear()
        if not (edits := [edit for edit, is_wanted in wanted if is_wanted]):
            return logits
        edited = logits.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        for edit in edits:
            edit(edited.view(-1))
        return edited

    def _is_any_short_of_min_tokens(self) -> bool:
        """The host's count may run ahead of the device's, which makes the final decision."""
        batch = self.lists.batch
        return any(
            len(request.output_token_ids) - batch.max_unconfirmed_tokens < request.min_tokens
            for request in (batch.requests[index] for index in batch.with_min_tokens)
        )

    def _keep_allowed(self, logits: Tensor) -> None:
        at = self._index(*self.lists.allowed)
        kept = logits[at]
        rows = self._rows[upload(self.lists.batch.restricted, logits.device)].flatten()
        logits.view(self.layout.num_rows, -1)[rows] = logits.new_full((), -torch.inf)
        logits[at] = kept

    def _ban_bad_words(self, logits: Tensor) -> None:
        (owners, last_tokens, recent_ends), prefixes = self.lists.bad_words
        complete = processors.completes_prefix(
            self.lists.recent_tokens(), recent_ends, self.drafts, owners, self._steps, prefixes
        )
        processors.ban(logits, self._index(owners, last_tokens), complete)

    def _ban_early_stops(self, logits: Tensor) -> None:
        owners, token_ids, first_allowed = self.lists.early_stops
        too_early = (self.positions[:, None] + self._steps)[owners] < first_allowed[:, None]
        processors.ban(logits, self._index(owners, token_ids), too_early)

    def _add_bias(self, logits: Tensor) -> None:
        (owners, token_ids), values = self.lists.biases
        logits[self._index(owners, token_ids)] += values[:, None]

    def _penalise(self, logits: Tensor) -> None:
        batch, (indices, penalties) = self.lists.batch, self.lists.penalties
        requests = [batch.requests[index] for index in batch.penalised]
        is_padding = self._steps[:, 1:] == self._steps[:, :-1]
        drafts = self.drafts.masked_fill(is_padding | (self.drafts >= batch.vocab), -1)
        processors.apply_penalties(
            logits,
            self._rows[indices] * batch.vocab,
            drafts[indices],
            self.histories.entries(requests, batch.vocab, logits.device),
            penalties,
        )

    @cached_property
    def _rows(self) -> Tensor:
        """[B, K + 1]. A request with fewer rows repeats its last, and edits it alike each time."""
        return self.layout.by_request(upload(np.arange(self.layout.num_rows), self.drafts.device))

    @cached_property
    def _steps(self) -> Tensor:
        """[B, K + 1]: how many drafts precede each of `_rows`."""
        return self._rows - self._rows[:, :1]

    def _index(self, owners: Tensor, token_ids: Tensor) -> Tensor:
        """[N, K + 1]: where each token stands in its owner's rows of the flat logits."""
        return (self._rows * self.lists.batch.vocab)[owners].add_(token_ids[:, None])
