"""Keeps the plugin's options and decisions in vLLM's config, which reaches every process.

They go in the device's config, since vLLM cannot copy a `VllmConfig` that has a foreign attribute,
and later hosts refuse a foreign key in `additional_config`.
"""

from typing import Any

from vllm.config import VllmConfig

from ascend_spec.options import KEY

OPTIONS, PLAN = KEY, f"{KEY}_plan"
OFF_BECAUSE = f"{KEY}_off_because"  # The cause, once the plugin has stepped aside.


def store(vllm_config: VllmConfig, key: str, value: Any) -> None:
    setattr(vllm_config.device_config, key, value)


def recall(vllm_config: VllmConfig, key: str) -> Any:
    return getattr(vllm_config.device_config, key, None)


def has_options(vllm_config: VllmConfig) -> bool:
    return recall(vllm_config, OPTIONS) is not None


def given_options(vllm_config: VllmConfig) -> Any:
    return recall(vllm_config, OPTIONS) if has_options(vllm_config) else {}
