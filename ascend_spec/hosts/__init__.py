"""Adapters for the releases of vllm-ascend, and the entry point that vLLM calls."""

import functools
from typing import Any


def register() -> None:
    """Hook the platform's last word on the config; all else follows from that config.

    vLLM calls this in every process, possibly before the host has applied its own patches,
    so it imports nothing that those patch.
    """
    from vllm.platforms import current_platform

    platform = type(current_platform)
    host_update = platform.check_and_update_config.__func__
    if getattr(host_update, "hooked_by_ascend_spec", False):
        return

    @functools.wraps(host_update)
    def check_and_update_config(cls: type, vllm_config: Any) -> None:
        from ascend_spec.hosts.activation import update_config

        update_config(vllm_config, functools.partial(host_update, cls, vllm_config))

    vars(check_and_update_config)["hooked_by_ascend_spec"] = True
    platform.check_and_update_config = classmethod(check_and_update_config)
