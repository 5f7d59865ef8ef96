"""Draws DSpark's drafts, inside the host's loop over its Markov head."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from ascend_spec.hosts import traits
from ascend_spec.hosts.patching import set_existing_attrs
from ascend_spec.step.drafts import DraftSampler
from ascend_spec.step.faults import NanDrafts


@contextmanager
def drawing_for_dspark(
    model: Any,
    sampler: DraftSampler | None,
    nan_drafts: NanDrafts,
    num_spec_tokens: int,
    captured: bool,
) -> Iterator[None]:
    """Makes each bias put our draw on top. The host adds it to the logits, and takes an argmax."""
    has_own_vocab = traits.DRAFTS_IN_DSPARKS_VOCABULARY.holds()
    name = "compute_draft_logits" if has_own_vocab else "compute_logits"
    offsets = getattr(model, "draft_id_to_target_id", None) if has_own_vocab else None
    compute_logits, markov_bias = getattr(model, name), model.markov_bias
    blocks, steps = [], itertools.count()

    def kept_logits(hidden_states: Tensor) -> Tensor:
        nan_drafts.watch(hidden_states[::num_spec_tokens])
        blocks.append(compute_logits(hidden_states))
        return blocks[0]

    def bias_for_the_draw(markov_embed: Tensor) -> Tensor:
        bias: Tensor = markov_bias(markov_embed)
        if sampler is None or sampler.is_argmax(captured):
            return bias
        step = next(steps)
        logits = blocks[0][step::num_spec_tokens][
            : len(bias)
        ]  # A view of what the host will add to.
        on_top = sampler.logits_with_draw_on_top(logits + bias, step, captured, offsets=offsets)
        logits.zero_()
        return on_top

    set_existing_attrs(model, **{name: kept_logits}, markov_bias=bias_for_the_draw)
    try:
        yield
    finally:
        set_existing_attrs(model, **{name: compute_logits}, markov_bias=markov_bias)
