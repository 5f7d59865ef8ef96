"""Adapters for the releases of vllm-ascend, and the entry point that vLLM calls."""

import functools
from typing import Any


def register() -> None:
    """Hook the platform's first and last word on the config; all else follows from that config.

    vLLM calls this in every process, possibly before the host has applied its own patches,
    so it imports nothing that those patch.
    """
    from vllm.platforms import current_platform

    platform = type(current_platform)
    if "hooked_by_ascend_spec" in vars(platform):
        return
    platform.hooked_by_ascend_spec = True
    host_defaults = platform.apply_config_platform_defaults.__func__
    host_update = platform.check_and_update_config.__func__

    @functools.wraps(host_defaults)
    def apply_config_platform_defaults(cls: type, vllm_config: Any) -> None:
        from ascend_spec.hosts import activation

        activation.before_host(vllm_config)
        host_defaults(cls, vllm_config)

    @functools.wraps(host_update)
    def check_and_update_config(cls: type, vllm_config: Any) -> None:
        from ascend_spec.hosts import activation

        # The host goes first: it sets other things only while the worker class is still "auto".
        host_update(cls, vllm_config)
        activation.after_host(vllm_config)

    platform.apply_config_platform_defaults = classmethod(apply_config_platform_defaults)
    platform.check_and_update_config = classmethod(check_and_update_config)
