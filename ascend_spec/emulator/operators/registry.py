"""Declares stand-ins. An operator, argument or mode that none covers raises by name."""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from ascend_spec.emulator import graphs

TORCH_NPU, ATB, CUSTOM = "torch_npu", "torch_npu.atb", "torch.ops._C_ascend"
FLA = "fla_npu.ops.ascendc"  # A library of linear attention, which 0.35 uses.
CANN = "cann_ops_transformer"  # CANN's own library of operators, which 0.35's newest models need.

Fixed = Mapping[str, Collection[Any]]
Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class StandIn:
    owner: str
    name: str
    call: Callable[..., Any]
    positional: tuple[str, ...]
    keywords: frozenset[str]


STAND_INS: list[StandIn] = []


def stands_for(
    owner: str,
    name: str | None = None,
    *,
    reads_values: bool = False,
    only: Fixed | None = None,
    ignores: str = "",
    takes_anything: bool = False,
) -> Callable[[Function], Function]:
    """Returns a decorator that registers a function as a stand-in, and leaves it as it is.

    Args:
        reads_values: it reads tensors in Python, so a graph must record it whole.
        only: keywords that it does not take, with the values at which that is right.
        ignores: keywords, apart by spaces, that change no result here.
        takes_anything: no argument changes its result.
    """
    fixed, ignored = dict(only or {}), ignores.split()

    def register(function: Function) -> Function:
        parameters = inspect.signature(function).parameters
        label, taken = f"{owner}.{name or function.__name__}", tuple(parameters)

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if takes_anything:
                return function()
            for key, value in kwargs.items():
                if key not in taken and key not in ignored and value not in fixed.get(key, [None]):
                    raise NotImplementedError(f"the NPU emulator has no {label} with {key}={value}")
            return function(*args, **{key: kwargs[key] for key in kwargs if key in taken})

        positional = tuple(
            key for key in taken if parameters[key].kind != inspect.Parameter.KEYWORD_ONLY
        )
        keywords = frozenset({*taken, *fixed, *ignored}).difference(positional)
        checked = graphs.kernel(call) if reads_values else call
        STAND_INS.append(StandIn(owner, name or function.__name__, checked, positional, keywords))
        return function

    return register
