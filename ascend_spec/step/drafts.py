"""Draws the drafter's tokens, and keeps their distributions for the verifier."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ascend_spec.batch import upload
from ascend_spec.drafting import DraftCache, draw_draft
from ascend_spec.ops.interface import (
    GREEDY_BELOW,
    Backend,
    Batch,
    DraftDistributions,
    Hints,
    Method,
)
from ascend_spec.step.requests import RequestBatch

# What a row holds when it belongs to no request: a greedy draft, with every filter off.
_IDLE = {"temperature": 0.0, "top_p": 1.0, "min_p": 0.0, "top_k": 0, "seeds": 0, "positions": 0}


class DraftSampler:
    """Its inputs live in fixed buffers, because a captured drafter replays on fixed addresses."""

    def __init__(
        self,
        backend: Backend,
        method: Method,
        shape: tuple[int, int, int],  # The most requests, the most drafts, the vocabulary.
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self._backend, self._method, self._dtype, self._device = backend, method, dtype, device
        self._capacity, _, self._vocab = shape
        self._buffers = {
            name: torch.zeros(
                self._capacity,
                dtype=torch.float32 if isinstance(idle, float) else torch.int64,
                device=device,
            )
            for name, idle in _IDLE.items()
        }
        self._slots = torch.empty_like(self._buffers["seeds"])
        self._rough = torch.empty_like(self._slots)
        # `coupled` compares tokens alone, so it needs no q.
        self.cache = None if method == "coupled" else DraftCache(*shape, dtype, device)
        self.idle()

    @property
    def shapes_a_seeded_text(self) -> bool:
        """Whether the next drafts must repeat for a request's seed to repeat."""
        requests = self._requests
        return self.cache is not None and requests is not None and requests.has_seeded_draws

    def idle(self) -> None:
        """Before a dummy run, which must leave every request's slot alone."""
        self._requests: RequestBatch | None = None
        self._batch: Batch | None = None
        for name, idle in _IDLE.items():
            self._buffers[name].fill_(idle)
        if self.cache is not None:
            self._slots.fill_(self.cache.spare_slot)
            self._rough.fill_(1)

    def prepare(self, requests: RequestBatch, positions: Tensor) -> None:
        """Before drafting for a step whose first token will stand at `positions`."""
        size = len(positions)
        if requests is not self._requests:
            self.idle()
            self._requests, self._batch = requests, requests.at(positions)
            for name, buffer in self._buffers.items():
                if (values := getattr(self._batch, name)) is not None:
                    buffer[:size] = values
            if self.cache is not None:
                self._slots[:size] = upload(self.cache.assign(requests.ids), self._device)
                unseeded = [not request.seeded for request in requests.requests]
                self._rough[:size] = upload(unseeded, self._device)
                # The scheduler drops drafts that a grammar forbids. Dropping a sampled draft
                # because of its value would bias the output, so these requests draft by argmax.
                with_grammar = [request.has_grammar for request in requests.requests]
                by_argmax = upload(with_grammar, self._device, np.bool_)
                self._buffers["temperature"][:size].masked_fill_(by_argmax, 0)
        self._buffers["positions"][:size] = positions
        if self.cache is not None:
            self.cache.forget(self._slots[:size])

    def sample(self, logits: Tensor, step: int | Tensor, captured: bool, depth: int = 1) -> Tensor:
        """[rows, V] -> [rows]. Rows are in batch order, with any padding last.

        With a `depth`, each request has that many rows, for its drafts from `step` on.
        """
        size, width = min(len(logits) // depth, self._capacity), logits.shape[1]
        drawn_from = logits[: size * depth].to(self._dtype)
        if width != self._vocab:
            drawn_from = pad(drawn_from, (0, self._vocab - width), value=-torch.inf)
        if depth > 1:
            step = step + torch.arange(depth, device=self._device).repeat(size)

        def by_row(buffer: Tensor) -> Tensor:
            return buffer[:size, None].expand(-1, depth).flatten() if depth > 1 else buffer[:size]

        # A graph freezes the choice of path, so it gets the one that serves any batch.
        known = None if captured else self._batch
        # Any q is exact, so a draft may skip a costly filter unless a seed's text depends on it.
        all_rough = self.cache is None or not (known is None or self.shapes_a_seeded_text)
        rough = all_rough or by_row(self._rough)
        batch = Batch(
            **{
                name: by_row(buffer)
                for name, buffer in self._buffers.items()
                if known is None or getattr(known, name) is not None
            },
            method=self._method,
            # Padding drafts by argmax, and so does a request under a grammar.
            hints=replace(known.hints if known else Hints(), rough=rough, none_greedy=False),
        )
        tokens, summaries = draw_draft(drawn_from, batch, step, self._backend)
        if self.cache is not None and not batch.hints.all_greedy:
            self.cache.store(by_row(self._slots), step, drawn_from, summaries)
        # A failed draw becomes token 0; its q has total 0, so it is verified as a fixed draft.
        tokens, padding = tokens.clamp_(min=0), len(logits) - len(tokens)
        return pad(tokens, (0, padding)) if padding else tokens

    def logits_with_draw_on_top(
        self, logits: Tensor, step: int, captured: bool, depth: int = 1
    ) -> Tensor:
        """For a host that takes the argmax itself: a tensor like `logits`, largest at the draw."""
        if not captured and self._batch is not None and self._batch.hints.all_greedy:
            return logits
        tokens = self.sample(logits, step, captured, depth)
        return torch.zeros_like(logits).scatter_(1, tokens[:, None], 1.0)

    def distributions(self, requests: RequestBatch) -> DraftDistributions | None:
        if self.cache is None:
            return None
        if requests is self._requests:
            return self.cache.distributions(self._slots[: len(requests.ids)])
        return self.cache.distributions(upload(self.cache.find(requests.ids), self._device))

    def release(self, request_ids: Iterable[str]) -> None:
        if self.cache is not None:
            self.cache.release(request_ids)


def distributions_from(probabilities: Tensor, temperature: Tensor) -> DraftDistributions:
    """The q of drafts that were drawn elsewhere, from its [B, K, V] probabilities."""
    # The verifier divides by the temperature, and reads a total of 0 as a draft not sampled.
    temperature, probabilities = temperature[:, None, None], probabilities.float()
    total = probabilities.sum(2, keepdim=True).masked_fill_(temperature < GREEDY_BELOW, 0)
    summaries = torch.cat([torch.zeros_like(total), torch.full_like(total, -torch.inf), total], 2)
    slots = torch.arange(len(probabilities), device=probabilities.device)
    return DraftDistributions(probabilities.log() * temperature, summaries, slots)
