"""Launches a kernel's binary directly, once Triton has compiled it.

Triton's own launcher classifies every argument and compares every global at each call, which takes
longer than most of these kernels run.
"""

import inspect
from collections.abc import Callable
from operator import itemgetter
from typing import Any


class Launcher:
    def __init__(self) -> None:
        self._binaries: dict[object, tuple[Any, Callable[[dict[str, Any]], Any]]] = {}

    def __call__(self, kernel: Any, programs: int, args: dict[str, Any]) -> None:
        """`args` are by parameter name. Their "variant" tells apart all whose types can differ."""
        key = kernel.fn, args["variant"]
        if known := self._binaries.get(key):
            binary, parameters = known
            binary[programs, 1, 1](*parameters(args))
            return
        binary = kernel[programs,](
            *(args[name] for name in inspect.signature(kernel.fn).parameters)
        )
        if binary is not None:  # The interpreter has none.
            # Triton 3.2 leaves the compile-time constants out of this, and later releases do not.
            self._binaries[key] = binary, itemgetter(*binary.src.signature)
