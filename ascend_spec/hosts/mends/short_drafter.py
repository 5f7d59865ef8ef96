"""A request that outgrows the drafter's context stops the engine, or the whole batch's drafting.

A rotary table is made long enough, which changes none of its entries. Any other drafter that is
too short is refused.
"""

from vllm.config import VllmConfig

from ascend_spec.hosts import traits
from ascend_spec.hosts.patching import write
from ascend_spec.options import ConfigError

# The other kinds derive their frequencies or their length from the trained context.
_STRETCHABLE = ("default", "linear", "llama3")


def stretch_drafter(vllm_config: VllmConfig) -> str | None:
    """Returns a warning if it did."""
    speculative, target = vllm_config.speculative_config, vllm_config.model_config
    draft = speculative and speculative.draft_model_config
    if draft is None or draft.model == target.model:
        return None
    config, needed = draft.hf_config.get_text_config(), target.max_model_len
    positions = getattr(config, "max_position_embeddings", None) or needed
    rope = getattr(config, "rope_parameters", None) or {}
    ropes = [kind for kind in rope.values() if isinstance(kind, dict)] or [rope]  # Or by layer.
    stretchable = all(kind.get("rope_type") in _STRETCHABLE for kind in ropes)
    if not stretchable:
        positions = min(_scaled(positions, kind) for kind in ropes)
    elif traits.SKIPS_DRAFTS_AT_THE_LIMIT.holds() and not speculative.max_model_len:
        # The host goes by this length, even where vLLM has extended the table itself.
        positions = min(positions, draft.max_model_len)
        write(draft, max_model_len=needed)
    if positions >= needed:
        return None
    lengths = f"the drafter has {positions:,} positions, but max_model_len is {needed:,}"
    if not stretchable:
        raise ConfigError(f"{lengths}. Set --max-model-len {positions}, or use another drafter.")
    write(config, max_position_embeddings=max(needed, config.max_position_embeddings))
    return f"{lengths}. Longer requests are exact, but may have few drafts accepted."


def _scaled(positions: int, rope: dict) -> int:
    trained = rope.get("original_max_position_embeddings", positions)
    return max(positions, int(trained * (rope.get("factor") or 1)))
