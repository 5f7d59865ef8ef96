"""Launches kernels through Triton's own launcher, to binaries that do nothing.

What is left of a step is the time that it takes the CPU to queue it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch


@contextmanager
def kernels_stubbed(run: Callable[..., None] = lambda *args: None) -> Iterator[None]:
    """Sends kernel launches to stub binaries, in a process whose kernels are interpreted.

    `run` takes the binary and what it is given.
    """
    from triton.backends.compiler import GPUTarget
    from triton.compiler import CompiledKernel
    from triton.runtime import JITFunction, driver
    from triton.runtime.interpreter import InterpretedFunction

    class Binary(CompiledKernel):
        function = packed_metadata = module = None

        def __init__(self, source: Any, **_: Any) -> None:
            self.src, self.name, self._run = source, source.name, partial(run, self)

        def _init_handles(self) -> None:
            pass

    @cache
    def compiled(kernel: InterpretedFunction) -> JITFunction:
        return JITFunction(kernel.fn, **kernel.kwargs)

    def launch(kernel: InterpretedFunction, *args: Any, grid: Any, **kwargs: Any) -> Any:
        """Launches without compiler options, as the host gives some that only Ascend's knows."""
        named = {name: kwargs[name] for name in kwargs.keys() & kernel.arg_names}
        return compiled(kernel).run(*args, grid=grid, warmup=False, **named)

    device = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),  # Any that stock Triton knows.
    )
    with (
        patch.object(type(driver), "active", device),
        patch("triton.compiler.compile", Binary),
        patch.object(InterpretedFunction, "run", launch),
    ):
        yield
