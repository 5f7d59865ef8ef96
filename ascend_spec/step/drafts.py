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
_FILTERS = ("top_p", "min_p", "top_k")


class DraftSampler:
    """Its inputs live in fixed buffers, because a captured drafter replays on fixed addresses."""

    def __init__(
        self,
        backend: Backend,
        method: Method,
        shape: tuple[int, int, int],  # The most requests, the most drafts, the vocabulary.
        dtype: torch.dtype,
        device: torch.device,
        slots: int | None = None,  # If given, so many unseeded requests sample, while `wanted`.
    ) -> None:
        self._backend, self._method, self._dtype, self._device = backend, method, dtype, device
        self._capacity, depth, self._vocab = shape
        self._by_choice, self._wanted = slots is not None, True
        self._requests: RequestBatch | None = None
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
        held = slots or self._capacity, depth, self._vocab
        self.cache = None if method == "coupled" else DraftCache(*held, dtype, device)
        self._allocated = self.cache
        self.idle()

    @property
    def shapes_a_seeded_text(self) -> bool:
        """Whether the next drafts must repeat for a request's seed to repeat."""
        has_seeds = self._requests is not None and self._requests.has_seeded_draws
        return has_seeds and self.cache is not None and not self._by_choice

    def want(self, sampled: bool) -> None:
        """The policy's choice, from the next drafts on."""
        if self._by_choice and sampled != self._wanted:
            self._wanted, self._requests = sampled, None

    def use_rule(self, method: Method) -> None:
        if method != self._method:
            self._method, self._requests = method, None
            self.cache = None if method == "coupled" else self._allocated

    def is_argmax(self, captured: bool) -> bool:
        """Whether all of the next drafts are. A graph must serve any batch."""
        return not (captured or self._batch is None or self._samples)

    def idle(self) -> None:
        """Before a dummy run, which must leave every request's slot alone."""
        self._requests = None
        self._batch: Batch | None = None
        self._samples = False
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
            by_argmax = self._assign_slots(requests)
            self._samples = not all(by_argmax)
            self._buffers["temperature"][:size].masked_fill_(
                upload(by_argmax, self._device, np.bool_), 0
            )
        if self._samples or not self._by_choice:
            self._buffers["positions"][:size] = positions
            if self.cache is not None:
                self.cache.forget(self._slots[:size])

    def _assign_slots(self, batch: RequestBatch) -> list[bool]:
        """Returns which requests draft by argmax."""
        requests, cache = batch.requests, self.cache
        if cache is None:
            return [not (self._wanted and request.draws) for request in requests]
        # The scheduler drops drafts that a grammar forbids. Dropping a sampled draft because of
        # its value would bias the output.
        able = [request.draws and not request.has_grammar for request in requests]
        if self._by_choice:
            chosen = [
                request.id
                for request, is_able in zip(requests, able, strict=True)
                if is_able and self._wanted and not request.seeded
            ]
            cache.admit(chosen, set(batch.ids).difference(chosen))
            slots = cache.find(batch.ids)
            able = [slot != cache.spare_slot for slot in slots]
        else:
            slots = cache.assign(batch.ids)
            self._rough[: len(slots)] = 1 - batch.seeded
        self._slots[: len(slots)] = upload(slots, self._device)
        return [not is_able for is_able in able]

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
        rough = all_rough or self._by_choice or by_row(self._rough)
        # In torch that path costs ten times the plain one, and nobody has asked to pay for it.
        unfiltered = captured and self._by_choice and self._backend.name == "torch"
        batch = Batch(
            **{
                name: by_row(buffer)
                for name, buffer in self._buffers.items()
                if (known is None or getattr(known, name) is not None)
                and not (unfiltered and name in _FILTERS)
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
        if self.is_argmax(captured):
            return logits
        tokens = self.sample(logits, step, captured, depth)
        return torch.zeros_like(logits).scatter_(1, tokens[:, None], 1.0)

    def distributions(self, requests: RequestBatch) -> DraftDistributions | None:
        if self.cache is None:
            return None
        if requests is self._requests:
            has_q = self._samples or not self._by_choice
            return self.cache.distributions(self._slots[: len(requests.ids)]) if has_q else None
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
