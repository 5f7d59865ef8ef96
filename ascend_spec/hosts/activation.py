"""Decides whether the plugin serves a config, and through which adapter.

vLLM repeats both steps for copies of the config, so they must be idempotent.
"""

from importlib import import_module
from types import ModuleType

from vllm.config import VllmConfig
from vllm.platforms import current_platform

from ascend_spec.hosts.log import logger
from ascend_spec.hosts.versions import adapter_name, takes_foreign_options
from ascend_spec.options import KEY, OFF_SWITCH, ConfigError, switched_off


def before_host(vllm_config: VllmConfig) -> None:
    additional = vllm_config.additional_config
    # Also when switched off, so that a rollback needs no change to the command.
    if isinstance(additional, dict) and KEY in additional and not takes_foreign_options():
        vllm_config.additional_config = dict(additional)
        setattr(vllm_config, KEY, vllm_config.additional_config.pop(KEY))
    if adapter := _adapter(vllm_config):
        adapter.before_host(vllm_config)


def after_host(vllm_config: VllmConfig) -> None:
    if adapter := _adapter(vllm_config):
        adapter.after_host(vllm_config)


def _adapter(vllm_config: VllmConfig) -> ModuleType | None:
    additional = vllm_config.additional_config
    has_options = hasattr(vllm_config, KEY) or (isinstance(additional, dict) and KEY in additional)
    if vllm_config.model_config is None or not (vllm_config.speculative_config or has_options):
        return None
    if switched_off():
        logger.info_once("ascend_spec is off (%s=0): this is the stock host.", OFF_SWITCH)
        return None
    if current_platform.device_name != "npu":
        if has_options:
            raise ConfigError(
                f"its options are set, but vLLM runs on {current_platform.device_name!r}. Install "
                "vllm-ascend, run under `ascend-spec emulate`, or remove the options."
            )
        return None
    return import_module(f"{__package__}.{adapter_name()}.config")
