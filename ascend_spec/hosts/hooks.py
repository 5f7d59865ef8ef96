"""How an adapter attaches to the host, and the start-up check that it still can."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pkgutil import resolve_name
from typing import Any

from ascend_spec.hosts.versions import installed
from ascend_spec.options import OFF_SWITCH, ConfigError


@dataclass(frozen=True)
class Hook:
    """Members of a host class or module that the adapter overrides or wraps."""

    owner: str  # "package.module:Class"
    members: tuple[str, ...]
    in_worker: bool = False  # Only a worker process can import the owner.


SHARED_HOOKS = (
    Hook(
        "vllm_ascend.platform:NPUPlatform",
        ("apply_config_platform_defaults", "check_and_update_config"),
    ),
    Hook("vllm.v1.core.sched.scheduler:Scheduler", ("schedule", "update_from_output")),
    Hook("vllm.v1.engine.async_llm:AsyncLLM", ("generate",)),
    Hook("vllm.v1.engine.output_processor:OutputProcessor", ("process_outputs",)),
    Hook("vllm_ascend.worker.worker:NPUWorker", ("init_device",), in_worker=True),
)


def missing_hooks(hooks: Iterable[Hook]) -> list[str]:
    missing = []
    for hook in hooks:
        try:
            owner = resolve_name(hook.owner)
        except (ImportError, AttributeError) as error:
            missing.append(f"{hook.owner} ({error})")
        else:
            missing += [f"{hook.owner}.{name}" for name in hook.members if not hasattr(owner, name)]
    return missing


def require_hooks(hooks: Iterable[Hook]) -> None:
    if missing := missing_hooks(hooks):
        raise ConfigError(
            f"this build of vllm-ascend {installed('vllm-ascend')} lacks {', '.join(missing)}. "
            f"Install an unmodified release, or set {OFF_SWITCH}=0 to run the stock host."
        )


@cache
def extend(base: type, mixin: type) -> type:
    """A subclass of whichever class the host or the user chose, with `mixin` in front."""
    # The first base decides the memory layout, which `adopt` needs to be that of `base`.
    layout = type(base.__name__, (base,), {"__module__": base.__module__})
    bases = (layout, *mixin.__mro__[:-1], base)
    return type(f"Spec{base.__name__}", bases, {"__module__": mixin.__module__})


def adopt(instance: Any, mixin: type) -> None:
    """Extend an object whose class the host hard-codes, and which differs by device."""
    base: type = type(instance)
    instance.__class__ = extend(base, mixin)


def route_config(vllm_config: Any, worker_module: str, scheduler_module: str) -> None:
    """Name our extensions of the worker and the scheduler that the host or the user chose."""
    parallel, scheduler = vllm_config.parallel_config, vllm_config.scheduler_config
    parallel.worker_cls = extension_name(worker_module, parallel.worker_cls)
    if not isinstance(scheduler.scheduler_cls, str):
        chosen = scheduler.get_scheduler_cls()
        scheduler.scheduler_cls = f"{chosen.__module__}.{chosen.__qualname__}"
    scheduler.scheduler_cls = extension_name(scheduler_module, scheduler.scheduler_cls)


def extension_name(module: str, base_name: str) -> str:
    """A name for vLLM's config that `module` resolves, with `resolve_extension`, in any process.

    The base class is spelled inside the name, so nothing else has to travel with it.
    """
    if base_name.startswith(f"{module}."):
        return base_name
    return f"{module}.{base_name.replace('.', '/')}"


def resolve_extension(attribute: str, mixin: type) -> type:
    if "/" not in attribute:
        raise AttributeError(attribute)
    return extend(resolve_name(attribute.replace("/", ".")), mixin)
