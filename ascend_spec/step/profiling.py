"""Names the plugin's share of a step in a profiler's trace."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

# `torch.profiler.record_function` would add 11 microseconds to each call, also with no profiler.
from torch._C._profiler import _RecordFunctionFast

from ascend_spec.options import KEY

Params = ParamSpec("Params")
Result = TypeVar("Result")


def traced(name: str) -> Callable[[Callable[Params, Result]], Callable[Params, Result]]:
    """Puts each call of the decorated function in a range of that name."""
    label = f"{KEY}: {name}"

    def decorate(function: Callable[Params, Result]) -> Callable[Params, Result]:
        @functools.wraps(function)
        def in_range(*args: Params.args, **kwargs: Params.kwargs) -> Result:
            with _RecordFunctionFast(label):
                return function(*args, **kwargs)

        return in_range

    return decorate
