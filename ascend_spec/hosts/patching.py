"""The ways in which the plugin changes the host. Each refuses a host that it does not fit."""

import functools
from collections.abc import Callable
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, TypeVar, cast

from ascend_spec.hosts.host_check import clashes, override_problems, overrides_of, refuse_drift
from ascend_spec.hosts.touchpoints import LEFT_OUT
from ascend_spec.hosts.traits import Trait

if TYPE_CHECKING:
    Mixin = Any  # The base is a host class that is known only at run time.
else:
    Mixin = object

Stock = Callable[..., Any]
Method = TypeVar("Method")
Class = TypeVar("Class", bound=type)


def override(method: Method) -> Method:
    """Marks a method that the host must have, with arguments that fit."""
    vars(method)["overrides_host"] = True
    return method


def only_where(trait: Trait) -> Callable[[Class], Class]:
    """On a host without the trait, the class is empty: it changes nothing and is not checked."""

    def decide(cls: Class) -> Class:
        if trait.holds():
            return cls
        kept = {name: vars(cls)[name] for name in ("__module__", "HOST") if name in vars(cls)}
        return cast(Class, type(cls.__name__, cls.__bases__, {**kept, LEFT_OUT: True}))

    return decide


def write(owner: object, **values: Any) -> None:
    """Set attributes of the host. With `=`, a write to a renamed one would do nothing, silently."""
    for name, value in values.items():
        if not hasattr(owner, name):
            refuse_drift([f"lacks {type(owner).__name__.removeprefix('Spec')}.{name}"])
        setattr(owner, name, value)


@functools.cache
def extend(base: type, mixin: type) -> type:
    """A subclass of whichever class the host or the user chose, with `mixin` in front."""
    refuse_drift(override_problems(mixin, base))
    # The first base decides the memory layout, which `adopt` needs to be that of `base`.
    layout = type(base.__name__, (base,), {"__module__": base.__module__})
    bases = (layout, *mixin.__mro__[:-1], base)
    return type(f"Spec{base.__name__}", bases, {"__module__": mixin.__module__})


def adopt(instance: Any, mixin: type) -> None:
    """Extend an object whose class the host hard-codes, and which differs by device."""
    refuse_drift(clashes(mixin, instance))
    base: type = type(instance)
    instance.__class__ = extend(base, mixin)


def wrap(target: Any, wrapper: object) -> None:
    """Put `wrapper`'s overrides around the methods of a class, or of one object.

    Unlike `adopt`, it leaves `type(target)` as it is. An override gets the host's method as `stock`
    and, if the target is a class, the instance as `host`.
    """
    host_class = target if isinstance(target, type) else type(target)
    refuse_drift(override_problems(type(wrapper), host_class))
    for name in overrides_of(type(wrapper)):
        write(target, **{name: _around(getattr(wrapper, name), getattr(target, name))})


def _around(ours: Callable[..., Any], stock: Stock) -> Callable[..., Any]:
    return functools.wraps(stock)(lambda *args, **kwargs: ours(stock, *args, **kwargs))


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
