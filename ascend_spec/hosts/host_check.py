"""The start-up check: the host still has every method, argument and attribute that we rely on."""

import inspect
import sys
from collections.abc import Iterable, Iterator
from importlib import import_module
from inspect import Parameter
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

from ascend_spec.hosts.releases import UnfitHost, installed
from ascend_spec.hosts.touchpoints import Kind, Touch, is_hosts, touches_in

_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def refuse_drift(problems: Iterable[str]) -> None:
    if found := sorted(set(problems)):
        raise UnfitHost.because(
            f"this build of vllm-ascend {installed('vllm-ascend')} {'; '.join(found)}. "
            "Install an unmodified release"
        )


def load(module: str) -> Any:
    """Import a module of an adapter, then check the classes that all imported so far rely on."""
    try:
        loaded = import_module(module)
        problems = [problem for ours in our_modules() for problem in _class_problems(ours)]
    except (ImportError, AttributeError) as error:
        problems = [f"lacks what {module} imports ({error})"]
    refuse_drift(problems)
    return loaded


def check_state(*instances: object) -> None:
    """For extended objects of the host, and ours that hold one, once the host has filled them."""
    refuse_drift(
        f"lacks {_host_name(owner)}.{name}"
        for instance in instances
        for owner, name in state_touched_by(instance, "read")
        if not hasattr(owner, name)
    )


def our_modules() -> list[ModuleType]:
    return [module for name, module in [*sys.modules.items()] if name.startswith(f"{__package__}.")]


def mixins_in(module: ModuleType) -> list[Any]:
    """A mixin names the class that it is written for in `HOST`."""
    classes = [value for value in vars(module).values() if isinstance(value, type)]
    return [cls for cls in classes if cls.__module__ == module.__name__ and hasattr(cls, "HOST")]


def overrides_of(mixin: type) -> dict[str, Any]:
    methods = inspect.getmembers(mixin, inspect.isfunction)
    return {name: method for name, method in methods if hasattr(method, "overrides_host")}


def override_problems(mixin: type, host: type) -> Iterator[str]:
    for name, override in overrides_of(mixin).items():
        if not any(name in vars(cls) for cls in host.__mro__):
            yield f"lacks {host.__name__}.{name}"
            continue
        ours = [p for p in _parameters(override) if p.name not in ("stock", "host")]
        theirs = _host_parameters(host, name)
        for argument in _misfits(ours, theirs):
            yield f"does not fit in the argument {argument} of {host.__name__}.{name}"


def clashes(mixin: type, host: object) -> Iterator[str]:
    """What the mixin takes for its private name, although the host uses it too."""
    names = {name for cls in mixin.__mro__[:-1] for name in vars(cls) if not name.startswith("__")}
    for name in (names | _our_attributes(mixin)) - {"HOST", *overrides_of(mixin)}:
        if hasattr(host, name):
            yield f"has {_host_name(host)}.{name}, a name that the plugin needs"


def state_touched_by(instance: object, kind: Kind) -> Iterator[tuple[object, str]]:
    """Each (owner, name) along the chains that start at `instance`, less our attributes on it."""
    ours = _our_attributes(type(instance))
    for touch in _touches_of(type(instance)):
        owner: Any = instance
        for name in touch.path if touch.kind == kind else ():
            if not (owner is instance and name in ours):
                yield owner, name
            if (owner := getattr(owner, name, None)) is None:
                break  # Missing, or a part that this engine does without.


def _class_problems(module: ModuleType) -> Iterator[str]:
    for mixin in mixins_in(module):
        yield from override_problems(mixin, resolve_name(mixin.HOST))
    for touch in touches_in(module):
        if is_hosts(touch.root) and not _declares(touch.root, touch.path[0]):
            yield f"lacks {touch.root.__name__}.{touch.path[0]}"


def _declares(cls: type, name: str) -> bool:
    """As a member, as a field, or in a constructor: there is no instance before a request."""
    makers = [vars(base).get(m) for base in cls.__mro__ for m in ("__init__", "__post_init__")]
    return (
        any(name in vars(base) for base in cls.__mro__)
        or name in getattr(cls, "__dataclass_fields__", ())
        or any(name in inspect.unwrap(f).__code__.co_names for f in makers if inspect.isfunction(f))
    )


def _touches_of(cls: type) -> Iterator[Touch]:
    for module in our_modules():
        yield from (
            touch
            for touch in touches_in(module)
            if touch.root in cls.__mro__ and not is_hosts(touch.root)
        )


def _our_attributes(cls: type) -> set[str]:
    return {
        touch.path[0]
        for touch in _touches_of(cls)
        if touch.kind == "assigned" and len(touch.path) == 1
    }


def _parameters(method: Any) -> list[Parameter]:
    return list(inspect.signature(method).parameters.values())[1:]


def _host_parameters(host: type, name: str) -> list[Parameter]:
    """Those of the first definition that spells them all out, and does not just pass them on."""
    found = [_parameters(getattr(cls, name)) for cls in host.__mro__ if name in vars(cls)]
    return next((ps for ps in found if not any(p.kind in _VARIADIC for p in ps)), found[0])


def _misfits(ours: list[Parameter], theirs: list[Parameter]) -> Iterator[str]:
    """Arguments that the override names and the host lacks or has elsewhere, and the reverse."""
    names = [p.name for p in theirs if p.kind not in _VARIADIC]
    for index, parameter in enumerate(ours):
        expected = names if parameter.kind == Parameter.KEYWORD_ONLY else names[index : index + 1]
        if parameter.kind not in _VARIADIC and parameter.name not in expected:
            yield parameter.name
    if not any(p.kind == Parameter.VAR_KEYWORD for p in ours):
        yield from set(names) - {p.name for p in ours}


def _host_name(instance: object) -> str:
    return next(filter(is_hosts, type(instance).__mro__), type(instance)).__name__
