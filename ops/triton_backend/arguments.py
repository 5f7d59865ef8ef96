"""Defines the kernels' arguments. A kernel takes the fields that its parameters name."""

from dataclasses import dataclass, field

from torch import Tensor


@dataclass(kw_only=True, eq=False, slots=True)
class KernelArgs:
    """Holds the arguments that the kernels of one call share. They change between launches.

    `flags` says which tensors count. An absent one is passed as any other of its dtype, so that
    its absence needs no binary of its own. Fields in capitals are compile-time constants.
    """

    # The logits, and which of their rows each request has.
    logits: Tensor
    row_stride: int
    vocab: int
    num_rows: int
    num_reqs: int
    rows_per_req: int
    bounds: Tensor
    drafts: Tensor
    flags: int

    # Sampling parameters, with an entry for each request.
    temperatures: Tensor
    seeds: Tensor
    positions: Tensor
    top_ks: Tensor
    top_ps: Tensor
    min_ps: Tensor
    may_skip_filter: Tensor
    coupled: Tensor
    max_top_k: int = 0  # The hint of that name; 0 if there is none.

    # The parts of `Edits`.
    edits: Tensor
    copies: Tensor
    counts: Tensor
    prompts: Tensor

    # The parts of `DraftDistributions`.
    q_logits: Tensor
    q_summaries: Tensor
    q_slots: Tensor
    q_depth: int = 0  # 0 if there is no q.
    steps: Tensor = field(init=False)  # The draft step to draw, of each request or of all.

    # What one kernel leaves for the next.
    row_stats: Tensor
    stats_stride: int
    draws_per_req: int = 0
    max_logits: Tensor  # These two come from torch's `max`, where that replaces the scan.
    argmaxes: Tensor

    # The state of the search, which `filter_kernel` and `search_kernel` describe.
    searches_done: int = 0
    searches_left: int = 0
    side: int = 0
    max_stride: int = 0

    # The results, which are set for the last kernels.
    token_ids: Tensor = field(init=False)
    num_accepted: Tensor = field(init=False)
    failed: Tensor = field(init=False)
    faults: Tensor = field(init=False)
    filler: int = field(init=False)

    SPARE_BITS: int  # The low bits of an fp32 that the logits' dtype leaves at zero.


@dataclass(kw_only=True, eq=False, slots=True)
class MaskArgs:
    """Holds the arguments of `mask_kernel`."""

    logits: Tensor
    row_stride: int
    vocab: int
    rows: Tensor
    num_masks: int
    allowed: Tensor
    words: int


@dataclass(kw_only=True, eq=False, slots=True)
class LookupArgs:
    """Holds the arguments of the kernels in `lookup.py`."""

    # The parts of `Contexts`, and each request's slot in them.
    tokens: Tensor
    lengths: Tensor
    ring_size: int
    window: int
    slots: Tensor
    num_reqs: int

    # The step's tokens, and the drafter's own drafts.
    token_ids: Tensor
    rows_per_req: int
    drafts: Tensor
    request_stride: int
    draft_stride: int
    num_own: int

    # These are set only if something is to be looked up.
    num_lookups: int = field(init=False)
    may_replace: Tensor = field(init=False)
    first_search: int = field(init=False)
    num_searches: int = field(init=False)
    scores: Tensor = field(init=False)
    found: Tensor = field(init=False)
    replaced: Tensor = field(init=False)


Args = KernelArgs | MaskArgs | LookupArgs
