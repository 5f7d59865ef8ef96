"""Keeps on the device which tokens each penalised request has seen, and how often it gave them."""

from collections import Counter
from collections.abc import Sequence
from itertools import takewhile

import numpy as np
import torch
from torch import Tensor

from ascend_spec.ops.interface import Histories
from ascend_spec.ops.torch_backend.forms import store
from ascend_spec.sampling.batch import upload
from ascend_spec.step.requests import Request


class _Tally:
    """Counts one request's output tokens, as far as they have been written to its slot."""

    def __init__(self, request: Request, slot: int) -> None:
        self.slot, self._output, self._num_read = slot, request.output_token_ids, 0
        self._counts: Counter[int] = Counter()

    @property
    def is_current(self) -> bool:
        """Returns False if the host took counted tokens back, as when their KV fails to load."""
        return self._num_read <= len(self._output)

    def read_new_tokens(self) -> list[tuple[int, int, int]]:
        """Counts the new output tokens, and returns the changed entries as (slot, token, count)."""
        new = list(takewhile(lambda token: token >= 0, self._output[self._num_read :]))
        self._num_read += len(new)
        self._counts.update(new)
        return [(self.slot, token, self._counts[token]) for token in set(new)]


class HistoryTable:
    """Keeps the penalised requests' `Histories`. A step uploads only the entries that changed."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._tallies: dict[Request, _Tally] = {}
        self._table: Histories | None = None

    def update(
        self, requests: Sequence[Request], vocab: int, device: torch.device
    ) -> tuple[Histories, list[int]]:
        """Returns the updated table and each request's slot. Any other request loses its slot."""
        table, known = self._with_room(len(requests), vocab, device), self._tallies
        self._tallies = {
            request: tally
            for request in requests
            if (tally := known.get(request)) and tally.is_current
        }
        if arrivals := [request for request in requests if request not in self._tallies]:
            self._admit(arrivals, table)
        changes = [entry for tally in self._tallies.values() for entry in tally.read_new_tokens()]
        _write(table.counts, changes)
        return table, [self._tallies[request].slot for request in requests]

    def _admit(self, arrivals: list[Request], table: Histories) -> None:
        capacity, vocab = table.counts.shape
        taken = {tally.slot for tally in self._tallies.values()}
        slots = [slot for slot in range(capacity) if slot not in taken][: len(arrivals)]
        words = []
        for request, slot in zip(arrivals, slots, strict=True):
            self._tallies[request] = _Tally(request, slot)
            table.counts[slot].zero_()
            table.prompts[slot].zero_()
            bits = _prompt_bits(request, vocab)
            words += [(slot, place, bits[place]) for place in bits.nonzero()[0]]
        _write(table.prompts, words)

    def _with_room(self, num_reqs: int, vocab: int, device: torch.device) -> Histories:
        old = self._table
        if old is not None and num_reqs <= len(old.counts):
            return old
        capacity = num_reqs if old is None else num_reqs + num_reqs // 4
        counts, prompts = (
            torch.empty(capacity, width, dtype=torch.int32, device=device)
            for width in (vocab, -(-vocab // 32))
        )
        if old is not None:
            counts[: len(old.counts)], prompts[: len(old.counts)] = old.counts, old.prompts
        self._table = Histories(counts, prompts)
        return self._table


def _write(table: Tensor, entries: list[tuple[int, int, int]]) -> None:
    if entries:
        rows, columns, values = np.array(entries, np.int64).T
        at, words = upload([rows * table.shape[1] + columns, values], table.device)
        store(table.view(-1), at, words.int())


def _prompt_bits(request: Request, vocab: int) -> np.ndarray:
    present = np.zeros(-(-vocab // 32) * 32, np.bool_)
    if request.repetition_penalty != 1:  # No other penalty looks at the prompt.
        prompt = np.asarray(request.prompt_token_ids, np.int64)
        present[prompt[(prompt >= 0) & (prompt < vocab)]] = True
    return np.packbits(present, bitorder="little").view(np.int32)
