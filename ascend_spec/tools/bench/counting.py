"""Counts what a call asks of a device, which does not depend on the device that runs it.

Triton kernels are counted exactly, in the interpreter. A torch operator counts as one launch that
reads each input once, or as much as it writes if it only picks entries out, evenly on all cores.
"""

import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

CORES = 48  # The vector cores of a 910B.
_NO_LAUNCH = ("empty", "new_empty", "empty_like", "empty_strided", "_unsafe_view", "lift_fresh")
_PICKING = ("gather", "index", "index_select", "searchsorted")
_NOT_READING_FIRST = (
    "copy_",
    "fill_",
    "zero_",
    "scatter_",
    "index_put_",
    "index_copy_",
    "exponential_",
)


@dataclass
class Work:
    launches: int = 0
    bytes_loaded: int = 0
    peak_temporary_bytes: int = 0
    busiest_core_bytes: int = 0  # What it loads in each launch, added up.


def count_work(call: Callable[[], object]) -> Work:
    work = Work()
    with _counting_kernels(work), _OperatorCounter(work):
        call()
    return work


class _OperatorCounter(TorchDispatchMode):
    def __init__(self, work: Work) -> None:
        super().__init__()
        self._work, self._live_bytes = work, 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name, inputs, outputs = func.overloadpacket.__name__, _tensors(args), _tensors(result)
        if not (func.is_view or name in _NO_LAUNCH):
            self._work.launches += 1
            shape_only = name.endswith("_like") or name.startswith("new_")
            read = inputs[1:] if shape_only or name in _NOT_READING_FIRST else inputs
            loaded = sum(map(_bytes, outputs if name in _PICKING else read))
            self._work.bytes_loaded += loaded
            self._work.busiest_core_bytes += loaded // CORES
        given = {tensor.untyped_storage().data_ptr() for tensor in _tensors((args, kwargs))}
        for storage in (tensor.untyped_storage() for tensor in outputs):
            if storage.data_ptr() not in given:
                self._track(storage.nbytes())
                weakref.finalize(storage, self._track, -storage.nbytes())
        return result

    def _track(self, change: int) -> None:
        self._live_bytes += change
        self._work.peak_temporary_bytes = max(self._work.peak_temporary_bytes, self._live_bytes)


@contextmanager
def _counting_kernels(work: Work) -> Iterator[None]:
    interpreter = sys.modules.get("triton.runtime.interpreter")
    if interpreter is None:
        yield
        return
    executor, builder = interpreter.GridExecutor, interpreter.InterpreterBuilder
    launch, load = executor.__call__, builder.create_masked_load

    by_core: Counter[int] = Counter()

    def counted_launch(*args: Any, **kwargs: Any) -> None:
        by_core.clear()
        with _disable_current_modes():  # The interpreter's own copies are no part of the kernel.
            launch(*args, **kwargs)
        work.launches += 1
        work.bytes_loaded += by_core.total()
        work.busiest_core_bytes += max(by_core.values(), default=0)

    def counted_load(self: Any, pointers: Any, mask: Any, *args: Any) -> Any:
        loaded = load(self, pointers, mask, *args)
        (x, y, z), (_, height, depth) = self.grid_idx, self.grid_dim
        program = (x * height + y) * depth + z
        by_core[program % CORES] += int(mask.data.sum()) * loaded.data.itemsize
        return loaded

    with (
        patch.object(executor, "__call__", counted_launch),
        patch.object(builder, "create_masked_load", counted_load),
    ):
        yield


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _bytes(tensor: Tensor) -> int:
    return min(tensor.nbytes, tensor.untyped_storage().nbytes())


@contextmanager
def kernels_stubbed(run: Callable[..., None] = lambda *args: None) -> Iterator[None]:
    """Sends kernel launches to stub binaries, so that a step takes only the time to queue it.

    The process must interpret its kernels. `run` takes the binary and what it is given.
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
