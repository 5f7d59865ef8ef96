"""Adapts the plugin to vllm-ascend. `docs/developer/design.md` shows what runs where."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from ascend_spec.hosts.planning import command

PLATFORM_HOOKS = ("apply_config_platform_defaults", "check_and_update_config")


def register() -> None:
    """Hooks the platform's first and last word on the config. All else follows from that config.

    vLLM calls this in every process, possibly before the host has applied its patches, so it
    imports nothing that those patch. It also runs with the plugin off, and so must never raise.
    """
    from vllm.platforms import current_platform

    platform = type(current_platform)
    if "hooked_by_ascend_spec" not in vars(platform):
        setattr(platform, "hooked_by_ascend_spec", True)  # noqa: B010
        for name in PLATFORM_HOOKS:
            if stock := getattr(platform, name, None):
                setattr(platform, name, classmethod(_hook(name, stock)))
        # It is imported wherever a command is parsed.
        engine_args = getattr(sys.modules.get("vllm.engine.arg_utils"), "EngineArgs", None)
        if hasattr(engine_args, "create_engine_config"):
            command.watch(engine_args)


def _hook(name: str, stock: Callable[[Any], None]) -> Callable[[type, Any], None]:
    @functools.wraps(getattr(stock, "__func__", stock))
    def hook(platform: type, vllm_config: Any) -> None:
        from ascend_spec.hosts.attach import activation

        activation.set_options_aside(vllm_config)
        if name == "apply_config_platform_defaults":
            activation.before_host(vllm_config)
        stock(vllm_config)
        if name == "check_and_update_config":
            activation.after_host(vllm_config)

    return hook
