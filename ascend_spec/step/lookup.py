"""Follows the drafter's drafts with tokens that are looked up in each request's own context."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from ascend_spec.ops.interface import (
    MAX_MATCH,
    MAX_RING_SIZE,
    RING_SLACK,
    RING_UNIT,
    Backend,
    Contexts,
)
from ascend_spec.ops.torch_backend.forms import store
from ascend_spec.sampling.batch import upload
from ascend_spec.step.profiling import traced

NO_TOKEN = -1  # In a context, for the places of an image or an embedding.


def ring_size_for(max_model_len: int) -> int:
    return min(-(-(max_model_len + 2 * RING_SLACK) // RING_UNIT) * RING_UNIT, MAX_RING_SIZE)


def empty_contexts(num_slots: int, ring_size: int, device: torch.device) -> Contexts:
    shape = num_slots, MAX_MATCH + ring_size
    return Contexts(
        torch.full(shape, NO_TOKEN, dtype=torch.float32, device=device),
        torch.zeros(num_slots, dtype=torch.int32, device=device),
    )


def write_contexts(contexts: Contexts, by_slot: Mapping[int, Sequence[int] | np.ndarray]) -> None:
    """Gives each slot to a request, and leaves nothing in it of the one before."""
    device, most = contexts.tokens.device, contexts.window + MAX_MATCH
    rows = np.full((len(by_slot), contexts.tokens.shape[1]), NO_TOKEN, np.float32)
    latest = [tokens[-most:] for tokens in by_slot.values()]
    for row, tokens in zip(rows, latest, strict=True):
        row[MAX_MATCH : MAX_MATCH + len(tokens)] = tokens
    slots = upload([*by_slot], device)
    store(contexts.tokens, slots, upload(rows, device, np.float32))
    store(contexts.lengths, slots, upload([*map(len, latest)], device, np.int32))


class Lookup:
    """Keeps the contexts on the device, where each step's tokens join them without a sync."""

    def __init__(
        self, backend: Backend, max_num_reqs: int, max_model_len: int, device: torch.device
    ) -> None:
        self._backend, self._device = backend, device
        # For requests whose drafts are dropped, in a prefill, or must all stay the drafter's.
        self.spare_slot = max_num_reqs
        self.contexts = empty_contexts(max_num_reqs + 1, ring_size_for(max_model_len), device)
        self._uploads: dict[type, tuple[Sequence[int], Tensor]] = {}

    @staticmethod
    def num_bytes(max_num_reqs: int, max_model_len: int) -> int:
        return (max_num_reqs + 1) * (MAX_MATCH + ring_size_for(max_model_len)) * 4

    @traced("look up")
    def run(
        self,
        slots: list[int],
        token_ids: Tensor,
        drafts: Tensor,
        num_lookups: int,
        may_replace: list[bool] | None,
    ) -> tuple[Tensor, Tensor | None]:
        """Does what `Backend.look_up` does, for lists that seldom change."""
        flags = None if may_replace is None else self._uploaded(may_replace, np.int32)
        at = self._uploaded(slots, np.int64)
        return self._backend.look_up(self.contexts, at, token_ids, drafts, num_lookups, flags)

    def _uploaded(self, values: Sequence[int], dtype: type) -> Tensor:
        if dtype not in self._uploads or self._uploads[dtype][0] != values:
            self._uploads[dtype] = values, upload(values, self._device, dtype)
        return self._uploads[dtype][1]
