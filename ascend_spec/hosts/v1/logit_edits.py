"""Lays out each request's masks, bias and penalties over its rows, in vLLM's order."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from vllm.v1.sample.metadata import SamplingMetadata

from ascend_spec import processors
from ascend_spec.hosts.requests import RequestBatch, upload


@dataclass(frozen=True, eq=False)
class LogitEdits:
    requests: RequestBatch
    metadata: SamplingMetadata
    row_counts: np.ndarray  # [B]
    drafts: Tensor  # [B, K]
    positions: Tensor  # [B]

    @property
    def needed(self) -> bool:
        return bool(
            self.requests.restricted
            or self.metadata.bad_words_token_ids
            or self.requests.biased
            or self.requests.penalised
            or self._short_of_min_tokens()
        )

    def apply(self, logits: Tensor) -> None:
        """Edit fp32 logits in place."""
        if self.requests.restricted:
            self._keep_allowed(logits)
        if self.metadata.bad_words_token_ids:
            self._ban_bad_words(logits)
        if short := self._short_of_min_tokens():
            self._ban_early_stops(logits, short)
        if self.requests.biased:
            self._add_bias(logits)
        if self.requests.penalised:
            self._penalise(logits)

    def _short_of_min_tokens(self) -> list[int]:
        """The host's count may run ahead of the device's, which makes the final decision."""
        batch = self.requests
        return [
            owner
            for owner in batch.with_min_tokens
            if len(batch.requests[owner].output_token_ids) - batch.max_unconfirmed_tokens
            < batch.requests[owner].params.min_tokens
        ]

    def _keep_allowed(self, logits: Tensor) -> None:
        rows, entries, _ = self._spread(self.requests.restricted)
        at, banned = self._upload(rows), self.requests.not_allowed[self._upload(entries)]
        logits[at] = logits[at].masked_fill_(banned, -torch.inf)

    def _ban_bad_words(self, logits: Tensor) -> None:
        by_owner = self.metadata.bad_words_token_ids
        owners = [owner for owner, words in by_owner.items() for _ in words]
        words = _padded([word for words in by_owner.values() for word in words], left=True)
        length = words.shape[1]
        outputs = [self.requests.requests[owner].output_token_ids[-length:] for owner in owners]
        recent = _padded(outputs, left=True, width=length)[:, 1:]
        rows, entries, steps = self._spread(owners)
        banned = self._upload(words[entries])
        active = processors.completes_prefix(
            self._upload(recent[entries]),
            self.drafts[self._upload(np.array(owners)[entries])].long(),
            self._upload(steps),
            banned[:, :-1],
        )
        processors.ban(logits, self._upload(rows), banned[:, -1], active)

    def _ban_early_stops(self, logits: Tensor, short: list[int]) -> None:
        stops = [
            (owner, token_id, request.num_prompt_tokens + request.params.min_tokens)
            for owner in short
            for request in [self.requests.requests[owner]]
            for token_id in request.params.all_stop_token_ids
            if 0 <= token_id < logits.shape[1]
        ]
        if stops:
            rows, entries, steps = self._spread(owner for owner, _, _ in stops)
            owners, token_ids, first_allowed = self._upload(np.array(stops)[entries].T)
            active = self.positions[owners] + self._upload(steps) < first_allowed
            processors.ban(logits, self._upload(rows), token_ids, active)

    def _add_bias(self, logits: Tensor) -> None:
        biases = [
            (owner, token_id, bias)
            for owner in self.requests.biased
            for token_id, bias in self.requests.requests[owner].params.logit_bias.items()
        ]
        owners, token_ids, values = map(np.array, zip(*biases, strict=True))
        rows, entries, _ = self._spread(owners)
        at = (self._upload(rows), self._upload(token_ids[entries]))
        logits[at] += upload(values[entries], logits.device, np.float32)

    def _penalise(self, logits: Tensor) -> None:
        penalised, metadata = self.requests.penalised, self.metadata
        rows, entries, steps = self._spread(penalised)
        outputs = _padded([self.requests.requests[owner].output_token_ids for owner in penalised])
        owners = self._upload(np.array(penalised)[entries])
        later = self._upload(np.arange(self.drafts.shape[1]) >= steps[:, None]).bool()
        earlier_drafts = self.drafts[owners].long().masked_fill_(later, -1)
        processors.apply_penalties(
            logits,
            self._upload(rows),
            metadata.prompt_token_ids[owners],
            torch.cat([self._upload(outputs)[self._upload(entries)], earlier_drafts], dim=1),
            metadata.repetition_penalties[owners, None],
            metadata.frequency_penalties[owners, None],
            metadata.presence_penalties[owners, None],
        )

    def _spread(self, owners: Iterable[int]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Repeat each entry of `owners` over its request's rows: (row, entry, draft step)."""
        requests = np.fromiter(owners, dtype=np.int64)
        counts = self.row_counts[requests]
        entries = np.repeat(np.arange(len(requests)), counts)
        steps = np.arange(len(entries)) - (counts.cumsum() - counts)[entries]
        first_rows = self.row_counts.cumsum() - self.row_counts
        return first_rows[requests][entries] + steps, entries, steps

    def _upload(self, values: np.ndarray) -> Tensor:
        return upload(np.ascontiguousarray(values), self.positions.device)


def _padded(lists: Sequence[Sequence[int]], left: bool = False, width: int = 1) -> np.ndarray:
    table = np.full((len(lists), max(width, *map(len, lists))), -1, dtype=np.int64)
    for row, tokens in zip(table, lists, strict=True):
        start = len(row) - len(tokens) if left else 0
        row[start : start + len(tokens)] = tokens
    return table
