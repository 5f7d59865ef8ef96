"""Lengthens the rotary table of a drafter that has fewer positions than the target's context.

That changes none of the table's entries. On the stock host a request that outgrows the drafter
stops the engine or the whole batch's drafting. A table that cannot be lengthened is refused.
"""

from typing import Any

from vllm.config import VllmConfig

from ascend_spec.hosts import traits
from ascend_spec.hosts.patching import set_existing_attrs
from ascend_spec.options import ConfigError

# The other kinds derive their frequencies or their length from the trained context.
_STRETCHABLE = ("default", "linear", "llama3")


def is_needed(vllm_config: VllmConfig) -> bool:
    speculative, target = vllm_config.speculative_config, vllm_config.model_config
    draft = speculative and speculative.draft_model_config
    if draft is None or draft.model == target.model:
        return False
    return _positions(speculative, target.max_model_len) < target.max_model_len


def apply(vllm_config: VllmConfig) -> str:
    speculative, needed = vllm_config.speculative_config, vllm_config.model_config.max_model_len
    draft, positions = speculative.draft_model_config, _positions(speculative, needed)
    lengths = f"the drafter has {positions:,} positions, but max_model_len is {needed:,}"
    if not _is_stretchable(config := draft.hf_config.get_text_config()):
        raise ConfigError(f"{lengths}. Set --max-model-len {positions}, or use another drafter.")
    if _goes_by_the_drafts_length(speculative):
        set_existing_attrs(draft, max_model_len=needed)
    set_existing_attrs(config, max_position_embeddings=max(needed, config.max_position_embeddings))
    return f"{lengths}. Longer requests are exact, but may have few drafts accepted."


def _positions(speculative: Any, default: int) -> int:
    draft = speculative.draft_model_config
    config = draft.hf_config.get_text_config()
    positions = getattr(config, "max_position_embeddings", None) or default
    if not _is_stretchable(config):
        return min(_scaled(positions, rope) for rope in _ropes(config))
    if _goes_by_the_drafts_length(speculative):
        return min(positions, draft.max_model_len)
    return positions


def _goes_by_the_drafts_length(speculative: Any) -> bool:
    """Returns whether the host stops at the drafter's own length, even if its table is longer."""
    return traits.SKIPS_DRAFTS_AT_THE_LIMIT.holds() and not speculative.max_model_len


def _ropes(config: Any) -> list[dict]:
    rope = getattr(config, "rope_parameters", None) or {}
    return [kind for kind in rope.values() if isinstance(kind, dict)] or [rope]  # By layer, or one.


def _is_stretchable(config: Any) -> bool:
    return all(rope.get("rope_type") in _STRETCHABLE for rope in _ropes(config))


def _scaled(positions: int, rope: dict) -> int:
    trained = rope.get("original_max_position_embeddings", positions)
    return max(positions, int(trained * (rope.get("factor") or 1)))
