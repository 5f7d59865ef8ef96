"""What a back end receives, returns and implements. Callers have checked shapes and dtypes."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Literal, Protocol

import torch
from torch import Tensor

Method = Literal["standard", "block", "coupled"]

GREEDY_BELOW = 1e-5
FLOAT32_MAX = torch.finfo(torch.float32).max


class Fault(IntEnum):
    """Why a request failed. Where several apply, the largest is reported."""

    NONE = 0
    ALL_MASKED = 1
    NAN = 2
    BAD_PARAMETER = 3


@dataclass(frozen=True, kw_only=True)
class Hints:
    """Facts about a batch that choose a fast path without a sync. The defaults always hold."""

    all_greedy: bool = False
    max_top_k: int | None = None
    """Every sampled request has a top-k between 1 and this."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Batch:
    """Sampling parameters as [B] tensors; `None` skips a filter for all requests."""

    temperature: Tensor
    seeds: Tensor
    positions: Tensor
    top_k: Tensor | None = None
    top_p: Tensor | None = None
    min_p: Tensor | None = None
    method: Method = "standard"
    hints: Hints = Hints()

    def __len__(self) -> int:
        return self.temperature.shape[0]


@dataclass(frozen=True, eq=False)
class DraftDistributions:
    """The q of each draft, read in place.

    A summary is (peak, cut, total) in fp32: token x has probability
    exp((logit[x] - peak) / temperature) / total if logit[x] >= cut, and none otherwise.
    A total of 0 stands for a draft that was not sampled, whose q is one-hot.
    """

    logits: Tensor  # [slots, >= K, V]
    summaries: Tensor  # [slots, >= K, 3]
    slots: Tensor  # [B]


@dataclass(frozen=True, eq=False)
class VerifyResult:
    """The outcome of one step. A failed request has only -1 and nothing accepted."""

    token_ids: Tensor  # [B, K + 1] int64, padded with -1
    num_accepted: Tensor  # [B] int64
    failed: Tensor  # [B] bool
    fault: Tensor  # [B] int32, a `Fault`


class Backend(Protocol):
    """Back ends agree on tokens for the same seeds, rounding at near-ties aside."""

    name: str

    def summarise(self, logits: Tensor, batch: Batch) -> Tensor:
        """[B, N, V] -> [B, N, 3] summaries. Greedy, NaN and all-masked rows have a total of 0."""

    def sample_draft(
        self, logits: Tensor, batch: Batch, step: int | Tensor
    ) -> tuple[Tensor, Tensor]:
        """[B, V] -> [B] tokens, -1 where none can be drawn, and the [B, 3] summaries."""

    def verify(
        self,
        logits: Tensor,  # [rows, V]
        cu_num_logits: Tensor | None,  # [B + 1]; None means K + 1 rows for every request
        draft_token_ids: Tensor,  # [B, K]
        batch: Batch,
        q: DraftDistributions | None,
    ) -> VerifyResult: ...
