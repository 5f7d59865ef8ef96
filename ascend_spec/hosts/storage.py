"""Keeps the plugin's options and plan in vLLM's config, which reaches every process."""

from typing import Any

from vllm.config import VllmConfig

from ascend_spec.hosts import traits
from ascend_spec.hosts.patching import write


def store(vllm_config: VllmConfig, key: str, value: Any) -> None:
    """In `additional_config` if the host allows, as the key of its compile cache covers that.

    Only on those hosts does the plugin slice what is compiled. On the others it goes in the
    device's config, since vLLM cannot copy a `VllmConfig` that has a foreign attribute.
    """
    if traits.TAKES_FOREIGN_OPTIONS.holds():
        write(vllm_config, additional_config={**vllm_config.additional_config, key: value})
    else:
        setattr(vllm_config.device_config, key, value)


def recall(vllm_config: VllmConfig, key: str) -> Any:
    additional = vllm_config.additional_config
    if isinstance(additional, dict) and key in additional:
        return additional[key]
    return getattr(vllm_config.device_config, key, None)
