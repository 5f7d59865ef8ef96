"""Draws the drafter's tokens, and remembers their distributions for the verifier."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor
from vllm.config import VllmConfig

from ascend_spec.drafting import DraftCache
from ascend_spec.hosts.log import logger
from ascend_spec.hosts.plan import Plan
from ascend_spec.hosts.requests import RequestBatch, upload
from ascend_spec.ops.interface import Backend, Batch, DraftDistributions, Hints

# What a row holds when it belongs to no request: a greedy draft, with every filter off.
_IDLE = {
    "temperature": 0.0,
    "top_p": 1.0,
    "min_p": 0.0,
    "top_k": 0,
    "seeds": 0,
    "positions": 0,
}


class DraftSampler:
    """Its inputs live in fixed buffers, because a captured drafter replays on fixed addresses."""

    def __init__(self, vllm_config: VllmConfig, plan: Plan, backend: Backend) -> None:
        model, scheduler = vllm_config.model_config, vllm_config.scheduler_config
        self._device = vllm_config.device_config.device
        self._backend, self._method = backend, plan.method
        self._vocab, self._dtype = model.get_vocab_size(), model.dtype
        max_rows = max(scheduler.max_num_batched_tokens, scheduler.max_num_seqs)
        self._buffers = {
            name: torch.full(
                (max_rows,),
                idle,
                dtype=torch.float32 if isinstance(idle, float) else torch.int64,
                device=self._device,
            )
            for name, idle in _IDLE.items()
        }
        self._slots = torch.empty_like(self._buffers["seeds"])
        self._cache, self.cache_bytes = None, 0
        if plan.method != "coupled":
            shape = (scheduler.max_num_seqs, vllm_config.num_speculative_tokens, self._vocab)
            self._cache = DraftCache(*shape, self._dtype, self._device)
            self.cache_bytes = self._cache.logits.nbytes
            logger.info(
                "ascend_spec: the draft-logit cache takes %.1f MiB (%s, %s).",
                self.cache_bytes / 2**20,
                " x ".join(map(str, self._cache.logits.shape)),
                self._dtype,
            )
        self.idle()

    def idle(self) -> None:
        """Before a dummy run, which must leave every request's slot alone."""
        self._requests: RequestBatch | None = None
        self._batch: Batch | None = None
        for name, idle in _IDLE.items():
            self._buffers[name].fill_(idle)
        if self._cache is not None:
            self._slots.fill_(self._cache.spare_slot)

    def prepare(self, requests: RequestBatch, positions: Tensor) -> None:
        """Before drafting for a step whose first token will stand at `positions`."""
        size = len(positions)
        if requests is not self._requests:
            self.idle()
            self._requests, self._batch = requests, requests.at(positions)
            for name, buffer in self._buffers.items():
                if (values := getattr(self._batch, name)) is not None:
                    buffer[:size] = values
            if self._cache is not None:
                self._slots[:size] = upload(self._cache.assign(requests.ids), self._device)
                # The scheduler drops drafts that a grammar forbids. Dropping a sampled draft
                # because of its value would bias the output, so these requests draft by argmax.
                with_grammar = upload(requests.with_grammar, self._device, np.bool_)
                self._buffers["temperature"][:size].masked_fill_(with_grammar, 0)
        self._buffers["positions"][:size] = positions
        if self._cache is not None:
            self._cache.forget(self._slots[:size])

    def sample(self, logits: Tensor, step: int | Tensor, captured: bool) -> Tensor:
        """[rows, V] -> [rows]. Rows are in batch order, with any padding last."""
        rows, width = logits.shape
        if width != self._vocab:
            logits = torch.nn.functional.pad(logits, (0, self._vocab - width), value=-torch.inf)
        logits = logits.to(self._dtype)
        # A graph freezes the choice of path, so it gets the one that serves any batch.
        known = None if captured else self._batch
        batch = Batch(
            **{
                name: buffer[:rows]
                for name, buffer in self._buffers.items()
                if known is None or getattr(known, name) is not None
            },
            method=self._method,
            hints=Hints() if known is None else known.hints,
        )
        tokens, summaries = self._backend.sample_draft(logits, batch, step)
        if self._cache is not None and not batch.hints.all_greedy:
            self._cache.store(self._slots[:rows], step, logits, summaries)
        # No negative id may reach an embedding. Its summary marks the stand-in as not sampled.
        return tokens.clamp_(min=0)

    def distributions(self, requests: RequestBatch) -> DraftDistributions | None:
        if self._cache is None:
            return None
        if requests is self._requests:
            return self._cache.distributions(self._slots[: len(requests.ids)])
        return self._cache.distributions(upload(self._cache.find(requests.ids), self._device))

    def release(self, request_ids: Iterable[str]) -> None:
        if self._cache is not None:
            self._cache.release(request_ids)
