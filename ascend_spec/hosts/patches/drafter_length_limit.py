"""Warns that the speculative config's `max_model_len` limits nothing. The host does not say so."""

from vllm.config import VllmConfig

from ascend_spec.hosts.attach import traits


def is_needed(vllm_config: VllmConfig) -> bool:
    limit = vllm_config.speculative_config and vllm_config.speculative_config.max_model_len
    is_shorter = bool(limit) and limit < vllm_config.model_config.max_model_len
    return is_shorter and not traits.SKIPS_DRAFTS_AT_THE_LIMIT.holds()


def apply(vllm_config: VllmConfig) -> str:
    return (
        f"max_model_len={vllm_config.speculative_config.max_model_len} in the speculative config "
        "has no effect on this release: longer requests get drafts too."
    )
