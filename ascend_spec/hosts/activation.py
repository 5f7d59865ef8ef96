"""Decides whether the plugin serves a config, and through which adapter."""

from collections.abc import Callable
from importlib import import_module

from vllm.config import VllmConfig
from vllm.platforms import current_platform

from ascend_spec.hosts.log import logger
from ascend_spec.hosts.versions import adapter_name
from ascend_spec.options import KEY, OFF_SWITCH, ConfigError, switched_off


def update_config(vllm_config: VllmConfig, host_update: Callable[[], None]) -> None:
    """vLLM repeats this for copies of the config, so it must be idempotent."""
    additional = vllm_config.additional_config
    has_options = isinstance(additional, dict) and KEY in additional
    speculates = vllm_config.speculative_config is not None
    if vllm_config.model_config is None or not (speculates or has_options):
        host_update()
    elif switched_off():
        logger.info_once("ascend_spec is off (%s=0): this is the stock host.", OFF_SWITCH)
        host_update()
    elif current_platform.device_name != "npu":
        if has_options:
            raise ConfigError(
                f"its options are set, but vLLM runs on {current_platform.device_name!r}. Install "
                "vllm-ascend, run under `ascend-spec emulate`, or remove the options."
            )
        host_update()
    else:
        adapter = import_module(f"{__package__}.{adapter_name()}.config")
        adapter.update_config(vllm_config, host_update)
