"""Keeps the plugin's options and plan in vLLM's config, which reaches every process."""

from typing import Any

from vllm.config import VllmConfig

from ascend_spec.hosts.patching import write
from ascend_spec.hosts.releases import takes_foreign_options


def store(vllm_config: VllmConfig, key: str, value: Any) -> None:
    """In `additional_config` if the host allows, as the key of its compile cache covers that.

    The V1 adapter changes what is compiled, and the V2 adapter does not.
    """
    if takes_foreign_options():
        write(vllm_config, additional_config={**vllm_config.additional_config, key: value})
    else:
        setattr(vllm_config, key, value)


def recall(vllm_config: VllmConfig, key: str) -> Any:
    additional = vllm_config.additional_config
    if isinstance(additional, dict) and key in additional:
        return additional[key]
    return getattr(vllm_config, key, None)
