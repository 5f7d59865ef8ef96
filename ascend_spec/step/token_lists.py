"""Uploads the lists of tokens that a batch's requests hold, such as bad words and biases.

Each kind is one flat table with a column for the owner, so a long list pads no other.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np
from torch import Tensor

from ascend_spec.sampling.batch import upload
from ascend_spec.step.requests import RequestBatch


class TokenLists:
    """Holds a batch's lists as tables on the device. Each is uploaded when it is first needed."""

    def __init__(self, batch: RequestBatch) -> None:
        self.batch = batch

    @cached_property
    def allowed(self) -> Tensor:
        """Returns the allowed tokens as [2, N]: owner, token."""
        requests, owners = self.batch.requests, self.batch.restricted
        return self._table(owners, [requests[owner].allowed_token_ids or () for owner in owners])

    @cached_property
    def biases(self) -> tuple[Tensor, Tensor]:
        """Returns the biased tokens as [2, N]: owner, token. Their [N] biases come second."""
        biases = [self.batch.requests[owner].logit_bias for owner in self.batch.biased]
        values = [value for bias in biases for value in bias.values()]
        return self._table(self.batch.biased, biases), upload(values, self.batch.device, np.float32)

    @cached_property
    def early_stops(self) -> Tensor:
        """Returns the stop tokens as [3, N]: owner, token, its first allowed position."""
        stops = [
            (owner, token_id, request.num_prompt_tokens + request.min_tokens)
            for owner in self.batch.with_min_tokens
            for request in [self.batch.requests[owner]]
            for token_id in request.stop_token_ids
            if 0 <= token_id < self.batch.vocab
        ]
        return upload(np.reshape(stops, (-1, 3)).T, self.batch.device)

    @cached_property
    def bad_words(self) -> tuple[Tensor, Tensor]:
        """Returns the bad words as a table of their last tokens and a table of their others.

        The first is [3, words]: owner, last token, where the owner's part of `recent_tokens` ends.
        The second is [3, other tokens]: word, token, how far before the word's last token it
        stands.
        """
        requests = self.batch.requests
        ends = np.cumsum(list(self._look_back.values()))
        words = [
            (owner, word, end)
            for owner, end in zip(self._look_back, ends, strict=True)
            for word in requests[owner].bad_words
        ]
        prefixes = [
            (index, token_id, distance)
            for index, (_, word, _) in enumerate(words)
            for distance, token_id in enumerate(word[-2::-1], start=1)
        ]
        last_tokens = [(owner, word[-1], end) for owner, word, end in words]
        return (
            upload(np.transpose(last_tokens), self.batch.device),
            upload(np.reshape(prefixes, (-1, 3)).T, self.batch.device),
        )

    def recent_tokens(self) -> Tensor:
        """Returns the end of each output, as far back as its request's bad words reach.

        An output that is too short is padded in front with -1.
        """
        recent: list[int] = []
        for owner, length in self._look_back.items():
            output = self.batch.requests[owner].output_token_ids
            recent += [-1] * (length - len(output))
            recent += output[max(len(output) - length, 0) :]
        return upload(recent, self.batch.device)

    @cached_property
    def _look_back(self) -> dict[int, int]:
        requests = self.batch.requests
        return {i: max(map(len, requests[i].bad_words)) - 1 for i in self.batch.with_bad_words}

    def _table(self, owners: list[int], lists: Sequence[Iterable[int]]) -> Tensor:
        tokens = [np.fromiter(token_ids, np.int64) for token_ids in lists]
        columns = np.repeat(owners, list(map(len, tokens))), np.concatenate(tokens)
        return upload(np.stack(columns), self.batch.device)
