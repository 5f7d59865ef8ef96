"""Lays out each request's masks, bias and penalties over its rows, in vLLM's order."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ascend_spec import processors
from ascend_spec.batch import upload
from ascend_spec.step.layout import RowLayout
from ascend_spec.step.requests import RequestBatch, padded


@dataclass(frozen=True, eq=False)
class LogitEdits:
    batch: RequestBatch
    layout: RowLayout
    drafts: Tensor  # [B, K]
    positions: Tensor  # [B]

    def __call__(self, logits: Tensor) -> Tensor:
        """An edited fp32 copy, or `logits` itself if no request asks for an edit."""
        edits = [
            (self._keep_allowed, self.batch.restricted),
            (self._ban_bad_words, self.batch.with_bad_words),
            (self._ban_early_stops, self._short_of_min_tokens()),
            (self._add_bias, self.batch.biased),
            (self._penalise, self.batch.penalised),
        ]
        edited = logits
        for edit, indices in edits:
            if indices:
                edited = edited.to(torch.float32, copy=edited is logits)
                edit(edited, indices)
        return edited

    def _short_of_min_tokens(self) -> list[int]:
        """The host's count may run ahead of the device's, which makes the final decision."""
        batch = self.batch
        return [
            index
            for index in batch.with_min_tokens
            if len(batch.requests[index].output_token_ids) - batch.max_unconfirmed_tokens
            < batch.requests[index].min_tokens
        ]

    def _keep_allowed(self, logits: Tensor, indices: list[int]) -> None:
        rows, entries, _ = self.layout.spread(indices)
        at, banned = self._upload(rows), self.batch.not_allowed[self._upload(entries)]
        logits[at] = logits[at].masked_fill_(banned, -torch.inf)

    def _ban_bad_words(self, logits: Tensor, indices: list[int]) -> None:
        requests = self.batch.requests
        owners = [index for index in indices for _ in requests[index].bad_words]
        words = padded([word for index in indices for word in requests[index].bad_words], left=True)
        length = words.shape[1]
        outputs = [requests[owner].output_token_ids[-length:] for owner in owners]
        recent = padded(outputs, left=True, width=length)[:, 1:]
        rows, entries, steps = self.layout.spread(owners)
        banned = self._upload(words[entries])
        active = processors.completes_prefix(
            self._upload(recent[entries]),
            self.drafts[self._upload(np.array(owners)[entries])].long(),
            self._upload(steps),
            banned[:, :-1],
        )
        processors.ban(logits, self._upload(rows), banned[:, -1], active)

    def _ban_early_stops(self, logits: Tensor, indices: list[int]) -> None:
        stops = [
            (index, token_id, request.num_prompt_tokens + request.min_tokens)
            for index in indices
            for request in [self.batch.requests[index]]
            for token_id in request.stop_token_ids
            if 0 <= token_id < logits.shape[1]
        ]
        if stops:
            rows, entries, steps = self.layout.spread(index for index, _, _ in stops)
            owners, token_ids, first_allowed = self._upload(np.array(stops)[entries].T)
            active = self.positions[owners] + self._upload(steps) < first_allowed
            processors.ban(logits, self._upload(rows), token_ids, active)

    def _add_bias(self, logits: Tensor, indices: list[int]) -> None:
        biases = [
            (index, token_id, bias)
            for index in indices
            for token_id, bias in self.batch.requests[index].logit_bias.items()
        ]
        owners, token_ids, values = map(np.array, zip(*biases, strict=True))
        rows, entries, _ = self.layout.spread(owners)
        at = (self._upload(rows), self._upload(token_ids[entries]))
        logits[at] += upload(values[entries], logits.device, np.float32)

    def _penalise(self, logits: Tensor, indices: list[int]) -> None:
        rows, entries, steps = self.layout.spread(indices)
        outputs = padded([self.batch.requests[index].output_token_ids for index in indices])
        drafts = self.drafts[self._upload(np.array(indices)[entries])].long()
        not_yet = self._upload(np.arange(drafts.shape[1]) >= steps[:, None]).bool()
        by_row = self._upload(entries)
        processors.apply_penalties(
            logits,
            self._upload(rows),
            self.batch.prompts[by_row],
            torch.cat([self._upload(outputs)[by_row], drafts.masked_fill_(not_yet, -1)], dim=1),
            *self.batch.penalties[by_row].split(1, dim=1),
        )

    def _upload(self, values: np.ndarray) -> Tensor:
        return upload(np.ascontiguousarray(values), self.positions.device)
