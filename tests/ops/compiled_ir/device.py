"""Sends Triton's launches to `Core`, through triton-ascend's own front end and launcher."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import torch
import triton
from torch.utils._python_dispatch import _disable_current_modes
from triton.compiler import ASTSource, CompiledKernel

from tests.ops.compiled_ir.compiler import A2, final_ir
from tests.ops.compiled_ir.core import Core
from tests.ops.compiled_ir.memory import DTYPES, MemRef, shape_of

CORES = 48  # The vector cores of a 910B.
_OPTIONS = ("multibuffer",)  # Those that a launch here may set.


class Launch(NamedTuple):
    binary: "Binary"
    by_core: list[Counter[str]]


class _Device:
    """Holds what the binaries do when they are launched. Triton keeps them for good."""

    on_launch: Callable[["Binary", tuple[int, ...], tuple[object, ...]], None]


class Binary(CompiledKernel):
    function = packed_metadata = module = None

    def __init__(self, source: ASTSource, options: dict[str, object], **_: object) -> None:
        source.hash()  # As a compile does. It notes the globals, which every launch then checks.
        self.src, self.name, self.metadata = source, source.name, SimpleNamespace(stream=None)
        self.options = {name: options[name] for name in _OPTIONS}

    def _init_handles(self) -> None:
        pass

    def run(self, *args: object) -> None:
        _Device.on_launch(self, args[:3], args[9:])


@contextmanager
def launches_to(on_launch: Callable[..., None]) -> Iterator[None]:
    """Calls `on_launch` with each launch's binary, grid and arguments."""
    run = triton.JITFunction.run

    def with_known_options(kernel: triton.JITFunction, *args: object, **kwargs: object) -> object:
        """Leaves out the compiler options that the host gives to a newer triton-ascend."""
        known = kwargs.keys() & {*kernel.arg_names, *_OPTIONS, "grid", "warmup"}
        return run(kernel, *args, **{name: kwargs[name] for name in known})

    cores = {"num_vectorcore": CORES, "num_aicore": CORES // 2}
    driver = SimpleNamespace(
        get_benchmarker=lambda: None,
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: A2.target,
        utils=SimpleNamespace(get_device_properties=lambda device: cores),
    )
    with (
        patch.object(triton.runtime.driver, "active", driver),
        patch.object(triton.JITFunction, "run", with_known_options),
        patch("triton.compiler.compile", Binary),
        patch.object(_Device, "on_launch", on_launch, create=True),
    ):
        yield


@contextmanager
def executing(edit: Callable[[str, str], str] = lambda name, text: text) -> Iterator[list[Launch]]:
    """Runs each launch's IR, as `edit` leaves it, and yields the list of the launches."""
    launches: list[Launch] = []

    @cache
    def core_for(binary: Binary) -> Core:
        return _core(edit(binary.name, _final_ir(binary)), "ascend_spec" in binary.src.fn.module)

    def execute(binary: Binary, grid: tuple[int, ...], args: tuple[object, ...]) -> None:
        core, by_core = core_for(binary), [Counter() for _ in range(CORES)]
        given = zip(binary.src.signature, args, strict=True)
        values = [value for name, value in given if name not in binary.src.constants]
        # Three pointers of the runtime's come first, and the grid last.
        with _disable_current_modes():
            typed = zip(values, core.parameter_types[3:-3], strict=True)
            arguments = [None] * 3 + [_argument(*pair) for pair in typed] + list(grid)
        for program in range(math.prod(grid)):
            by_core[program % CORES] += core.run(program, arguments)
        launches.append(Launch(binary, by_core))

    with launches_to(execute):
        yield launches


_core = cache(Core)


@cache
def _final_ir(binary: Binary) -> str:
    return final_ir(binary.src, **binary.options)


def _argument(value: object, kind: str) -> object:
    if not isinstance(value, torch.Tensor):
        return int(value) if kind.startswith("i") else DTYPES[kind](value)
    # A kernel may touch a tensor from its first element to its last, and no other of the storage.
    extent = 1 + sum(
        (size - 1) * step for size, step in zip(value.shape, value.stride(), strict=True)
    )
    flat = value.detach().as_strided([extent if value.numel() else 0], [1])
    return MemRef(np.asarray(flat.view(torch.uint8)), shape_of(kind)[1], 0, (extent,), (1,))
