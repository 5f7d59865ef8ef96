"""Hooks the start of the engine core and of a worker, in whichever process holds a plan."""

import functools
import sys
from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any

_STARTS = (
    ("vllm.v1.engine.core", "EngineCore", "__init__", "engine_core"),
    ("vllm.v1.worker.worker_base", "WorkerWrapperBase", "init_device", "worker"),
)


class ProcessHooks:
    """Wraps those of vLLM's two classes that this process has imported, and imports nothing.

    It travels in the config, and so hooks a spawned process as its config arrives. vLLM loads
    plugins too late for that. The plugin's part is imported when the wrapped method runs, so each
    process imports its own part alone, and after the host has imported and patched the same.
    """

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return ProcessHooks, ()

    def __init__(self) -> None:
        for module, class_name, method, process in _STARTS:
            cls = getattr(sys.modules.get(module), class_name, None)
            if cls and hasattr(cls, method) and not hasattr(cls, "hooked_by_ascend_spec"):
                setattr(cls, "hooked_by_ascend_spec", True)  # noqa: B010
                setattr(cls, method, _through(process, getattr(cls, method)))


def _through(process: str, stock: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(stock)
    def start(*args: Any, **kwargs: Any) -> None:
        resolve_name(f"ascend_spec.hosts.attach.{process}:start")(stock, *args, **kwargs)

    return start
