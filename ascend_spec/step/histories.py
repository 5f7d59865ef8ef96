"""Keeps on the device which tokens each penalised request has seen, and how often it gave them."""

from collections import Counter
from collections.abc import Sequence
from itertools import takewhile

import numpy as np
import torch
from torch import Tensor

from ascend_spec.batch import upload
from ascend_spec.step.requests import Request

_SPARE_ENTRIES = 256


class _Tally:
    """One request's part of the table: an entry for each distinct token, the prompt's first."""

    def __init__(self, request: Request, vocab: int) -> None:
        # Only the repetition penalty looks at the prompt.
        prompt = request.prompt_token_ids if request.repetition_penalty != 1 else ()
        distinct = np.unique(np.asarray(prompt, np.int64))
        self.prompt = distinct[(distinct >= 0) & (distinct < vocab)].astype(np.int32)
        self.size, self.start, self.capacity = len(self.prompt), 0, 0
        self._output, self._num_read = request.output_token_ids, 0
        self._places: dict[int, int] = {}
        self._counts: Counter[int] = Counter()

    @property
    def is_current(self) -> bool:
        """The host takes tokens back when it fails to load their KV."""
        return self._num_read <= len(self._output)

    def read_new_tokens(self) -> list[tuple[int, int, int]]:
        """The entries that they change, as (place, token, count)."""
        new = list(takewhile(lambda token: token >= 0, self._output[self._num_read :]))
        self._num_read += len(new)
        self._counts.update(new)
        return [(self._place(token), token, self._counts[token]) for token in set(new)]

    def _place(self, token: int) -> int:
        if token not in self._places:
            place = int(self.prompt.searchsorted(token))
            if place == len(self.prompt) or self.prompt[place] != token:
                place, self.size = self.size, self.size + 1
            self._places[token] = place
        return self._places[token]


class Histories:
    """A step uploads only the entries that changed."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._tallies: dict[Request, _Tally] = {}
        self._table = torch.empty(0, 2, dtype=torch.int32)  # Token ids, and counts in the output.

    def entries(
        self, requests: Sequence[Request], vocab: int, device: torch.device
    ) -> tuple[Tensor, Tensor, Tensor]:
        """For each distinct token of each request: the request's index, the token, its count."""
        known = {request: tally for request, tally in self._tallies.items() if tally.is_current}
        self._tallies = {
            request: known.get(request) or _Tally(request, vocab) for request in requests
        }
        tallies = list(self._tallies.values())
        changes = [tally.read_new_tokens() for tally in tallies]
        if any(tally.size >= tally.capacity for tally in tallies):
            self._make_room(device)
        changed = [
            (tally.start + place, token, count)
            for tally, of_tally in zip(tallies, changes, strict=True)
            for place, token, count in of_tally
        ]
        if changed:
            update = upload(changed, device)
            self._table[update[:, 0]] = update[:, 1:].int()

        starts, sizes = np.array([(tally.start, tally.size) for tally in tallies]).T
        ends, gaps = upload([sizes.cumsum(), starts + sizes - sizes.cumsum()], device)
        entries = torch.arange(int(sizes.sum()), device=device)
        owners = torch.searchsorted(ends, entries, right=True)
        token_ids, counts = self._table[entries.add_(gaps[owners])].T
        return owners, token_ids, counts

    def _make_room(self, device: torch.device) -> None:
        """Copies on the device. It leaves out the requests that have gone."""
        parts, start = [], 0
        for tally in self._tallies.values():
            part = self._table[tally.start : tally.start + tally.capacity]
            if not tally.capacity:
                part = upload(np.pad(tally.prompt[:, None], ((0, 0), (0, 1))), device, np.int32)
            parts.append(part)
            if tally.size >= tally.capacity:
                tally.capacity = tally.size + _SPARE_ENTRIES
                parts.append(part.new_empty(tally.capacity - len(part), 2))
            tally.start, start = start, start + tally.capacity
        self._table = torch.cat(parts)
