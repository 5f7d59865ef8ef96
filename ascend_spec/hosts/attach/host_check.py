"""Checks that the host has every method, argument and attribute that a process's adapter needs.

It runs before that process changes anything, so a server can still fall back to the stock host.
"""

import ast
import dis
import functools
import inspect
import sys
from collections.abc import Iterable, Iterator, Sequence
from importlib import import_module
from inspect import Parameter
from types import CodeType, ModuleType
from typing import Any

from ascend_spec.hosts.attach.touchpoints import Touch, classes_in, own_names, source_of, touches_in
from ascend_spec.hosts.patching import Wrapper, overrides_of
from ascend_spec.hosts.releases import installed
from ascend_spec.options import CannotServe

_HOSTS = "ascend_spec.hosts"
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def check_host(modules: Iterable[str], live: Sequence[object] = ()) -> None:
    """Imports these modules, and raises `CannotServe` if the host does not fit them.

    `live` holds the host's objects that exist already, or the classes chosen for them. They are
    checked in the place of the base classes that the modules name.
    """
    try:
        imported = [import_module(name) for name in modules]
    except ImportError as error:
        refuse_drift([f"lacks what the plugin imports ({error})"])
    refuse_drift(problem for ours in with_imports(imported) for problem in _problems(ours, live))


def refuse_drift(problems: Iterable[str]) -> None:
    if found := sorted(set(problems)):
        raise CannotServe(
            f"this build of vllm-ascend {installed('vllm-ascend')} {'; '.join(found)}. "
            "Install an unmodified release"
        )


def with_imports(modules: Iterable[ModuleType]) -> list[ModuleType]:
    """Returns the modules, and all of `hosts` that they import."""
    found = list(modules)
    for module in found:
        for node in source_of(module).body:
            if isinstance(node, ast.ImportFrom) and (name := node.module or "").startswith(_HOSTS):
                found += {sys.modules[name]} - set(found)
    return found


def _problems(module: ModuleType, live: Sequence[object]) -> Iterator[str]:
    for cls, source in classes_in(module).items():
        if base := getattr(cls, "HOST", None):
            host = _in_place_of(base, live)
            yield from _override_problems(cls, _class_of(host))
            for name in () if issubclass(cls, Wrapper) else own_names(cls, source):
                if _has(host, name):
                    yield f"has {_class_of(host).__name__}.{name}, a name that the plugin needs"
    for touch in set(touches_in(module)):
        yield from _missing_along(touch, _in_place_of(touch.root, live))


def _in_place_of(base: type, live: Sequence[object]) -> object:
    # vllm-ascend replaces some of vLLM's classes by subclasses, which others need not derive from.
    original = next(c for c in base.__mro__ if not c.__module__.startswith("vllm_ascend.patch"))
    return next((host for host in live if issubclass(_class_of(host), original)), base)


def _class_of(host: object) -> type:
    return host if isinstance(host, type) else type(host)


def _missing_along(touch: Touch, owner: object) -> Iterator[str]:
    for name in touch.path:
        if not _has(owner, name):
            yield f"lacks {_class_of(owner).__name__}.{name}"
        # The rest cannot be known of a class, of a part that is built later, or of an unused one.
        if isinstance(owner, type) or (owner := getattr(owner, name, None)) is None:
            break


def _has(host: object, name: str) -> bool:
    """Returns whether an object has the attribute or will get it, or a class's instances will."""
    if hasattr(host, name) or name in getattr(host, "__dataclass_fields__", ()):
        return True
    methods = (
        inspect.unwrap(method)
        for cls in _class_of(host).__mro__
        for key, method in vars(cls).items()
        if inspect.isfunction(method) and (key != "__init__" or isinstance(host, type))
    )
    return any(
        name in _attrs_set_by(method.__code__)
        for method in methods
        if inspect.isfunction(method) and name in method.__code__.co_names
    )


@functools.cache
def _attrs_set_by(code: CodeType) -> set[str]:
    return {step.argval for step in dis.get_instructions(code) if step.opname == "STORE_ATTR"}


def _override_problems(ours: type, host: type) -> Iterator[str]:
    for name, override in overrides_of(ours).items():
        if not any(name in vars(cls) for cls in host.__mro__):
            yield f"lacks {host.__name__}.{name}"
            continue
        parameters = [p for p in _parameters(override) if p.name not in ("stock", "host")]
        for argument in _misfits(parameters, _host_parameters(host, name)):
            yield f"does not fit in the argument {argument} of {host.__name__}.{name}"


def _parameters(method: Any) -> list[Parameter]:
    return list(inspect.signature(method).parameters.values())[1:]


def _host_parameters(host: type, name: str) -> list[Parameter]:
    """Returns those of the first definition that spells them out, and does not pass them on."""
    found = [_parameters(getattr(cls, name)) for cls in host.__mro__ if name in vars(cls)]
    return next((ps for ps in found if not any(p.kind in _VARIADIC for p in ps)), found[0])


def _misfits(ours: list[Parameter], theirs: list[Parameter]) -> Iterator[str]:
    """Yields arguments that the override names and the host lacks or moved, and the reverse."""
    names = [p.name for p in theirs if p.kind not in _VARIADIC]
    for index, parameter in enumerate(ours):
        expected = names if parameter.kind == Parameter.KEYWORD_ONLY else names[index : index + 1]
        if parameter.kind not in _VARIADIC and parameter.name not in expected:
            yield parameter.name
    if not any(p.kind == Parameter.VAR_KEYWORD for p in ours):
        yield from set(names) - {p.name for p in ours}
