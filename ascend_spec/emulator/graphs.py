"""Emulates graph capture as a device has it.

A replay runs the recorded operators again, on the recorded tensors and with the Python values
that they had. No Python code in between runs again, and a sync during capture raises.
"""

import functools
import inspect
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

from ascend_spec.emulator import graph_limit

_SYNCING = (
    "item",
    "_local_scalar_dense",
    "is_nonzero",
    "equal",
    "nonzero",
    "masked_select",
    "multinomial",
)
_SYNCING_METHODS = ("tolist", "numpy", "cpu")


@dataclass
class _Task:
    function: Callable[..., Any]
    arguments: tuple[Any, Any]
    result: Any = None

    def run(self) -> None:
        result = self.function(*self.arguments[0], **self.arguments[1])
        for recorded, new in zip(tree_leaves(self.result), tree_leaves(result), strict=False):
            if isinstance(new, Tensor) and new.data_ptr() != recorded.data_ptr():
                recorded.copy_(new)
            elif hasattr(new, "wait"):  # A collective's handle.
                new.wait()


class NPUGraph:
    capturing: "NPUGraph | None" = None
    updating: _Task | None = None

    def __init__(self) -> None:
        self.recorded: list[_Task | ExternalEvent] = []
        self._remaining: list[_Task | ExternalEvent] = []

    def capture_begin(self, **options: Any) -> None:
        NPUGraph.capturing = self

    def capture_end(self) -> None:
        NPUGraph.capturing = None
        # Only now: a capture here runs its collectives, in which other ranks would wait.
        graph_limit.admit(self)

    def replay(self) -> None:
        if self._remaining:
            raise RuntimeError("the last replay still waits for an event; a device would hang")
        self._remaining = self.recorded[::-1]
        self.resume()

    @torch.inference_mode()
    def resume(self) -> None:
        while self._remaining:
            step = self._remaining[-1]
            if isinstance(step, _Task):
                step.run()
            elif not step.take(self):
                return
            self._remaining.pop()


class ExternalEvent:
    """Stops a replay until the host has updated the task behind this event."""

    def __init__(self) -> None:
        self._is_set = False
        self._waiting: NPUGraph | None = None

    def wait(self, stream: object = None) -> None:
        if NPUGraph.capturing is not None:
            NPUGraph.capturing.recorded.append(self)

    def reset(self, stream: object = None) -> None:
        self._is_set = False

    def record(self, stream: object = None) -> None:
        self._is_set = True
        if self._waiting is not None:
            self._waiting.resume()

    def take(self, graph: NPUGraph) -> bool:
        was_set, self._is_set = self._is_set, False
        self._waiting = None if was_set else graph
        return was_set


@contextmanager
def graph(target: NPUGraph, *args: Any, **kwargs: Any) -> Iterator[None]:
    with ExitStack() as stack:
        target.capture_begin()
        stack.callback(target.capture_end)
        for name in _SYNCING_METHODS:
            method = _unless_capturing(name, getattr(Tensor, name))
            stack.enter_context(patch.object(Tensor, name, method))
        stack.enter_context(_Recorder(target))
        yield


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Marks a stand-in for one device operator: it is recorded whole, and may read its tensors."""

    @functools.wraps(function)
    def launch(*args: Any, **kwargs: Any) -> Any:
        if NPUGraph.updating is not None:
            NPUGraph.updating.arguments = _frozen(args, kwargs)
            return None
        if (capturing := NPUGraph.capturing) is None:
            return function(*args, **kwargs)
        with patch.object(NPUGraph, "capturing", None), _disable_current_modes():
            result = function(*args, **kwargs)
        capturing.recorded.append(_Task(function, _frozen(args, kwargs), _frozen(result)))
        return result

    return launch


def is_current_stream_capturing() -> bool:
    return NPUGraph.capturing is not None


def graph_task_group_end(stream: object) -> object:
    assert NPUGraph.capturing is not None
    return NPUGraph.capturing.recorded[-1]


def graph_task_update_begin(stream: object, task: _Task) -> None:
    NPUGraph.updating = task


def graph_task_update_end(stream: object) -> None:
    NPUGraph.updating = None


class _Recorder(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, target: NPUGraph) -> None:
        super().__init__()
        self._target = target

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Both are Python code, of which a device sees only the operators.
        if isinstance(func, torch._ops.HigherOrderOperator):
            with self:
                return func.py_kernels[torch.DispatchKey.CompositeExplicitAutograd](*args, **kwargs)
        if func.namespace in ("vllm", "_vllm_ascend_lora"):
            with self:
                return func.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs)
        name = func.overloadpacket.__name__
        masks = [tensor for tensor in _tensors(args[1:2]) if tensor.dtype == torch.bool]
        fills_a_scalar = name.startswith("index_put") and args[2].ndim == 0
        if name in _SYNCING or (name.startswith("index") and masks and not fills_a_scalar):
            _refuse(name)
        result = func(*args, **kwargs)
        given = {tensor.untyped_storage().data_ptr() for tensor in _tensors(args)}
        is_new = any(
            tensor.untyped_storage().data_ptr() not in given for tensor in _tensors(result)
        )
        writes = func._schema.is_mutable and torch.Tag.inplace_view not in func.tags
        if (is_new and "empty" not in name) or writes or func.namespace == "c10d":
            self._target.recorded.append(_Task(func, _frozen(args, kwargs), _frozen(result)))
        return result


def _frozen(*values: Any) -> Any:
    """Returns a snapshot of the values that shares their tensors' present storage.

    A graph keeps addresses: neither a changed list nor a tensor's new storage reaches it.
    """
    with _disable_current_modes():
        return tree_map(lambda leaf: leaf.detach() if isinstance(leaf, Tensor) else leaf, values)


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _unless_capturing(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    def checked(*args: Any, **kwargs: Any) -> Any:
        if NPUGraph.capturing is not None:
            _refuse(name)
        return method(*args, **kwargs)

    return checked


def _refuse(name: str) -> None:
    """Raises for a sync during graph capture, unless the caller is vLLM or vllm-ascend.

    They are let off: they read tensors that are in CPU memory, which here all tensors are.
    """
    modules = (
        frame.f_globals.get("__name__", "")
        for frame, _ in traceback.walk_stack(inspect.currentframe())
    )
    caller = next(
        module for module in modules if module != __name__ and module.split(".")[0] != "torch"
    )
    if not caller.startswith("vllm"):
        raise RuntimeError(f"{name} syncs with the host, which is not allowed during graph capture")
