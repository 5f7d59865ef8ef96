"""Defines what a back end receives, returns and implements. Callers check shapes and dtypes."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, ClassVar, Literal, Protocol

import torch
from torch import Tensor

Method = Literal["standard", "block", "coupled"]

GREEDY_BELOW = 1e-5
FLOAT32_MAX = torch.finfo(torch.float32).max

MAX_MATCH = 16  # Longer matches count as equal. They predict next to no better.
LONG_MATCH = 4  # From this length on, a match predicts better than a drafter that has faded.
RING_UNIT, MAX_RING_SIZE = 2048, 32_768  # A ring's size is a multiple of the first.
RING_SLACK = 512  # Its oldest places, which hold drafts or the start of a match.


class Fault(IntEnum):
    """Says why a request failed. Where several apply, the largest is reported."""

    NONE = 0
    ALL_MASKED = 1
    NAN = 2
    BAD_PARAMETER = 3


@dataclass(frozen=True, kw_only=True)
class Hints:
    """Holds facts about a batch that choose a fast path without a sync. The defaults suit any."""

    all_greedy: bool = False
    max_top_k: int | None = None
    """Every sampled request has a top-k between 1 and this."""
    top_k_ceiling: int | None = field(default=None, compare=False)
    """No top-k is larger, though some requests may have none. It affects speed alone."""
    max_position: int | None = field(default=None, compare=False)
    """No request's position is larger."""
    unit_temperature: bool = field(default=False, compare=False)
    """Every sampled request has a temperature of 1."""
    none_greedy: bool = field(default=False, compare=False)
    may_skip_filter: Tensor | bool = field(default=False, compare=False)
    """Lets a draft skip a filter that is costly in its row: for all requests, or as [B] int64."""


@dataclass(eq=False)
class DraftRound:
    """Stands for a batch's draft steps at one set of positions, whose noise can be made at once."""

    num_steps: int
    noise: Tensor | None = None  # The back end's.


@dataclass(frozen=True, kw_only=True, eq=False)
class Batch:
    """Holds the sampling parameters as [B] tensors. `None` skips a filter for all requests."""

    temperature: Tensor
    seeds: Tensor
    positions: Tensor
    top_k: Tensor | None = None
    top_p: Tensor | None = None
    min_p: Tensor | None = None
    method: Method = "standard"
    hints: Hints = Hints()
    memo: ClassVar[dict[Any, Any] | None] = None
    """Lets a back end keep what it derives from the parameters, from one step to the next.

    Whoever sets it on a batch has checked them, and changes none but `positions` after that.
    Nor may the slots change in which its drafts' q is kept.
    """
    draft_round: ClassVar[DraftRound | None] = None

    def __len__(self) -> int:
        return self.temperature.shape[0]

    def changed(self, **changes: Any) -> "Batch":
        """Returns a copy, which may also get a memo or a round. `replace` would check it all."""
        batch = Batch.__new__(Batch)
        vars(batch).update(vars(self), **changes)
        return batch


@dataclass(frozen=True, eq=False)
class DraftDistributions:
    """Describes the distribution q that each draft was drawn from. It is read in place.

    A summary is (max_logit, threshold, sum_exp) in fp32. If logit[x] >= threshold, token x has
    probability exp((logit[x] - max_logit) / temperature) / sum_exp, and otherwise none. A sum_exp
    of 0 stands for a draft that was not sampled, whose q is one-hot. So are all past the depth.
    A max_logit of +inf is stored as the largest fp32, and every +inf then has a weight of 1.
    """

    logits: Tensor  # [slots, depth, V]
    summaries: Tensor  # [slots, depth, 3]
    slots: Tensor  # [B]


@dataclass(frozen=True, eq=False)
class Contexts:
    """Holds each request's latest tokens in a ring. -1 stands for what is no token.

    The first `MAX_MATCH` columns repeat the last, so that a match needs no wrap-around. Tokens are
    exact in fp32, in which an NPU compares fastest.
    """

    tokens: Tensor  # [slots, MAX_MATCH + ring size] fp32
    lengths: Tensor  # [slots] int32: the tokens so far, less whole rings once there are two

    @property
    def ring_size(self) -> int:
        return self.tokens.shape[1] - MAX_MATCH

    @property
    def window(self) -> int:
        """Returns how far back a copy may start."""
        return self.ring_size - RING_SLACK


@dataclass(frozen=True, eq=False)
class Histories:
    """Holds the tokens that penalties count, with a slot for each request that has penalties."""

    counts: Tensor  # [slots, V] int32: how often each token stands in the output
    prompts: Tensor  # [slots, ceil(V / 32)] int32: a bit for each token of the prompt


class EditColumn(IntEnum):
    """Names the columns of `Edits.table`."""

    COPY = 0  # The first of the request's rows in `Edits.copies`, or -1.
    SLOT = 1  # Its slot in `Edits.histories`, or -1.
    REPETITION = 2
    FREQUENCY = 3
    PRESENCE = 4


@dataclass(frozen=True, kw_only=True, eq=False)
class Edits:
    """Describes changes to some requests' logits. They apply in fp32, and never in place.

    A copy takes the place of a request's rows. Penalties then apply, and count the earlier drafts.
    """

    table: Tensor  # [B, EditColumn] fp32
    copied_rows: Tensor  # [N]: the row that each copy replaces
    penalised: Tensor  # [R]: the requests that have a slot
    penalised_rows: Tensor  # [R, K + 1]; a request with fewer rows repeats its last
    copies: Tensor | None = None  # [N, V] fp32
    histories: Histories | None = None


@dataclass(frozen=True, eq=False)
class VerifyResult:
    """Holds the outcome of one step. A failed request has only -1 and nothing accepted."""

    token_ids: Tensor  # [B, K + 1] int64, padded with -1
    num_accepted: Tensor  # [B] int64
    failed: Tensor  # [B] bool
    fault: Tensor  # [B] int32, a `Fault`


class Backend(Protocol):
    """Samples and verifies drafts.

    All back ends give the same tokens for the same seeds, rounding at near-ties aside.
    """

    name: str

    def summarise(self, logits: Tensor, batch: Batch) -> Tensor:
        """Returns the [B, N, 3] summaries of [B, N, V] logits, as in `DraftDistributions`.

        Greedy, NaN and all-masked rows have a sum_exp of 0.
        """

    def sample_draft(
        self,
        logits: Tensor,  # [B, V]
        batch: Batch,
        step: int | Tensor,
        q: DraftDistributions | None = None,  # Contiguous, and in the dtype of `logits`.
        *,
        coupled: Tensor | None = None,  # As in `verify`.
        filler: int = -1,  # The token where none can be drawn.
    ) -> Tensor:
        """Returns a draft from each row, and writes its distribution into `q`.

        A greedy, coupled or failed draw gets a sum_exp of 0, so such draws may share a slot.
        """

    def verify(
        self,
        logits: Tensor,  # [rows, V]
        cu_num_logits: Tensor | None,  # [B + 1]; None means K + 1 rows for every request
        draft_token_ids: Tensor,  # [B, K]
        batch: Batch,
        q: DraftDistributions | None,
        *,
        edits: Edits | None = None,
        coupled: Tensor | None = None,  # [B] int64: 1 puts a request under the `coupled` rule.
        filler: int = -1,  # The first token of a failed request.
        token_dtype: torch.dtype = torch.int64,
        repeatable: bool = True,  # If not, near-ties may round otherwise on another machine.
    ) -> VerifyResult:
        """Keeps a prefix of each request's drafts, and draws one more token."""

    def mask(self, logits: Tensor, rows: Tensor, allowed: Tensor) -> None:
        """Sets to -inf, in place, each logit of `rows` [N] that has no bit in `allowed`.

        `allowed` is [N, words]. NaN stays, so that it still fails its request.
        """

    def look_up(
        self,
        contexts: Contexts,
        slots: Tensor,  # [B] int64
        token_ids: Tensor,  # [B, rows per request], padded with -1
        drafts: Tensor,  # [B, P] int64: the drafter's
        num_lookups: int,
        may_replace: Tensor | None = None,  # [B] int32
    ) -> tuple[Tensor, Tensor | None]:
        """Appends a step's tokens to the contexts, and returns [B, P + num_lookups] drafts.

        The drafter's come first, and those that are looked up follow. Where `may_replace` is 1, a
        long match gives all of them instead. The second result is 1 for those requests. Requests
        may share a slot only if nothing that is looked up for them is used.
        """
