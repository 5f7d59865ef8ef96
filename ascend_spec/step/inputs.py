"""Defines what a host hands to one step, and what it gets back."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from ascend_spec.ops.interface import DraftDistributions, Edits
from ascend_spec.step.layout import RowLayout
from ascend_spec.step.requests import RequestBatch


@dataclass(kw_only=True, eq=False, slots=True)
class StepInputs:
    requests: RequestBatch
    layout: RowLayout
    logits: Tensor  # [rows, V], with any padding last
    drafts: Tensor  # [B, rows_per_req - 1]
    positions: Tensor  # [B]: where each request's first new token stands
    grammar: "GrammarMask | None" = None  # Applied to `logits` in place.
    nan_rows: Tensor | None = None  # [rows], if found before a host's mask overwrote them
    editor: "Callable[[StepInputs, Tensor], Edits | None] | None" = None  # In place of `Editor`.
    q: DraftDistributions | None = None  # For drafts that the verifier's sampler did not draw.
    logprobs_mode: str | None = None  # In vLLM's spelling, if any request wants logprobs.
    given_tokens: Mapping[int, int] = field(default_factory=dict)  # By request; it has no drafts.


@dataclass(frozen=True, eq=False)
class GrammarMask:
    rows: np.ndarray  # [N]
    allowed: np.ndarray  # [N, words] int32: a bit for each token, lowest first


@dataclass(eq=False, slots=True)
class StepResult:
    token_ids: Tensor  # [B, rows_per_req], padded with -1; a failed request gets token 0
    num_accepted: Tensor  # [B]
    faults: Tensor  # [B]
    logprob_logits: Tensor | None  # [rows, V]: raw or processed, as the mode asks
