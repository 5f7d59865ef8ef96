"""Holds the ways in which the plugin changes the host. `host_check` first makes sure they fit."""

import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from ascend_spec.options import CannotServe

if TYPE_CHECKING:
    Mixin = Any  # The base is a host class that is known only at run time.
else:
    Mixin = object

Stock = Callable[..., Any]
Method = TypeVar("Method")


def override(method: Method) -> Method:
    """Marks a method that the class in `HOST` must have, with arguments that fit."""
    vars(method)["overrides_host"] = True
    return method


def overrides_of(cls: type) -> dict[str, Any]:
    methods = inspect.getmembers(cls, inspect.isfunction)
    return {name: method for name, method in methods if hasattr(method, "overrides_host")}


def set_existing_attrs(owner: object, **values: Any) -> None:
    """Sets attributes of the host. With `=`, a write to a renamed one would silently do nothing."""
    for name, value in values.items():
        if not hasattr(owner, name):
            raise CannotServe(f"this build of the host lacks {type(owner).__name__}.{name}")
        setattr(owner, name, value)


def inject_mixin(instance: Any, mixin: type) -> Any:
    """Puts `mixin` in front of the class of an object that the host has built, and returns it."""
    base: type = type(instance)
    instance.__class__ = _extended(base, mixin)
    return instance


@functools.cache
def _extended(base: type, mixin: type) -> type:
    # The first base decides the memory layout, which must stay that of `base`.
    layout = type(base.__name__, (base,), {"__module__": base.__module__})
    return type(f"Spec{base.__name__}", (layout, mixin, base), {"__module__": mixin.__module__})


class Wrapper:
    """Puts its overrides around the methods of one host object, or class, and keeps its own state.

    An override gets the host's method as `stock`. If `host` is a class, the instance follows as
    `host`. Of two wrappers on one method, the later is the outer.
    """

    HOST: ClassVar[type]

    def __init__(self, host: Any) -> None:
        self.host = host

    def fits(self) -> bool:
        """Returns whether a patch applies to this object."""
        return True

    def attach(self) -> None:
        for name in overrides_of(type(self)):
            set_existing_attrs(
                self.host, **{name: _around(getattr(self, name), getattr(self.host, name))}
            )


def _around(ours: Callable[..., Any], stock: Stock) -> Callable[..., Any]:
    return functools.wraps(stock)(lambda *args, **kwargs: ours(stock, *args, **kwargs))
