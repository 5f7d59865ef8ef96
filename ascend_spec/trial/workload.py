"""Holds one step's inputs, for a sampler class that is called with no engine."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor

from ascend_spec.ops.interface import Backend, Batch, DraftDistributions
from ascend_spec.step.drafts import DraftSampler
from ascend_spec.step.inputs import GrammarMask
from ascend_spec.step.requests import Request


@dataclass(frozen=True, kw_only=True, eq=False)
class Workload:
    logits: Tensor  # [B * (K + 1), V]
    drafts: Tensor  # [B, K]
    params: list[dict[str, Any]]  # Each request's, in vLLM's spelling.
    batch: Batch  # Their filters and rule.
    histories: list[tuple[list[int], list[int]]]  # Each request's prompt and output.
    q: DraftDistributions | None = None
    allowed: np.ndarray | None = None  # [B * (K + 1), words]: a grammar's masks
    draft_logits: list[Tensor] | None = None  # K of [B, V], if the drafts are still to be drawn.

    def requests(self) -> list[Request]:
        def request(row: int, logprobs: int | None = None, **params: Any) -> Request:
            described = Request(id=str(row), **{"seed": row, **params}, seeded="seed" in params)
            prompt, output = self.histories[row]
            return replace(described, prompt_token_ids=prompt, output_token_ids=output)

        return [request(row, **params) for row, params in enumerate(self.params)]

    def grammar(self) -> GrammarMask | None:
        rows = np.arange(len(self.logits))
        return None if self.allowed is None else GrammarMask(rows, self.allowed)

    def draft_sampler(self, backend: Backend) -> DraftSampler | None:
        if self.draft_logits is None:
            return None
        shape, logits = (*self.drafts.shape, self.logits.shape[1]), self.logits
        return DraftSampler(backend, self.batch.method, shape, logits.dtype, logits.device)  # type: ignore[arg-type]

    def draft(self, sampler: DraftSampler | None, into: Tensor) -> None:
        """Draws any drafts that are still to be drawn, into [B, K]."""
        for step, logits in enumerate(self.draft_logits or ()):
            assert sampler is not None
            into[:, step] = sampler.sample(logits, step, captured=False)
