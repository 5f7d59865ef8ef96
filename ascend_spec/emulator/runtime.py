"""Emulates `torch.npu`: streams, events and memory. All work is done when its call returns."""

import functools
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from ascend_spec.emulator import graph_limit, graphs, memory
from ascend_spec.emulator.modules import add_module, do_nothing

CPU = torch.device("cpu")
MEMORY_BYTES = 64 << 30
SOC_VERSION_910B = 220
NAME = "emulated Ascend910B1"


class Event:
    __init__ = wait = reset = synchronize = do_nothing

    def record(self, stream: object = None) -> None:
        self._recorded_at = time.perf_counter()

    def elapsed_time(self, end: "Event") -> float:
        return 1000 * (end._recorded_at - self._recorded_at)

    def query(self) -> bool:
        return True


class Stream:
    __init__ = __enter__ = __exit__ = wait_stream = wait_event = synchronize = do_nothing
    device = CPU

    def record_event(self, event: Event | None = None) -> Event:
        return event or Event()


def returning(value: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


def _distinct(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a new wrapper of `function`: Dynamo refuses one function under two names it knows."""
    return lambda *args, **kwargs: function(*args, **kwargs)


def is_npu(device: object) -> bool:
    return isinstance(device, str) and device.startswith("npu")


def install() -> None:
    stream = Stream()
    npu = add_module(
        "torch_npu.npu",
        Event=Event,
        ExternalEvent=graphs.ExternalEvent,
        Stream=Stream,
        NPUGraph=graphs.NPUGraph,
        graph=graphs.graph,
        graph_task_group_begin=do_nothing,
        graph_task_group_end=graphs.graph_task_group_end,
        graph_task_update_begin=graphs.graph_task_update_begin,
        graph_task_update_end=graphs.graph_task_update_end,
        config=SimpleNamespace(),
        default_generators={CPU: graph_limit.Generator()},
        current_stream=returning(stream),
        default_stream=returning(stream),
        stream=lambda stream: nullcontext(),
        device=lambda device: nullcontext(),
        get_device_properties=returning(
            SimpleNamespace(
                name=NAME,
                total_memory=MEMORY_BYTES,
                vector_core_num=2,
                cube_core_num=1,
                multi_processor_count=2,
            )
        ),
        current_device=returning(CPU),
        device_count=returning(8),
        # Libraries that see an available NPU move their own tensors to it.
        is_available=returning(False),
        is_current_stream_capturing=graphs.is_current_stream_capturing,
        get_soc_version=returning(SOC_VERSION_910B),
        get_device_name=returning(NAME),
        mem_get_info=returning((MEMORY_BYTES, MEMORY_BYTES)),
        memory_stats=returning({}),
        **dict.fromkeys(
            ("memory_allocated", "memory_reserved", "max_memory_allocated"), returning(0)
        ),
        **dict.fromkeys(
            (
                "empty_cache",
                "graph_pool_handle",
                "manual_seed_all",
                "reset_peak_memory_stats",
                "set_compile_mode",
                "set_device",
                "set_stream",
                "synchronize",
            ),
            do_nothing,
        ),
    )
    add_module("torch_npu.npu.utils", _erase_stream=do_nothing, is_support_inf_nan=returning(True))
    vars(torch)["npu"] = npu
    vars(torch.version)["cann"] = None
    torch.accelerator.synchronize = _distinct(do_nothing)

    # Both give a copy, as they do on a device.
    for name in ("npu", "pin_memory"):
        setattr(torch.Tensor, name, lambda tensor, *args, **kwargs: tensor.clone())


def stand_in_for_the_accelerator() -> None:
    """Points `torch.accelerator` at the emulated device, and makes non-blocking moves copy.

    Later hosts reach the device through `torch.accelerator`, and rely on real copies.
    """
    npu = sys.modules["torch_npu.npu"]
    move: Callable[..., torch.Tensor] = torch.Tensor.to
    for name in dir(torch.accelerator):
        if name in vars(npu) and not name.startswith("_") and name != "is_available":
            setattr(torch.accelerator, name, _distinct(getattr(npu, name)))
    vars(torch.accelerator).update(
        get_memory_info=npu.mem_get_info,
        current_device_index=returning(0),
        set_device_index=do_nothing,
        empty_host_cache=do_nothing,
        device_index=npu.device,
    )

    def to(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        if is_npu(kwargs.get("device")):
            kwargs["device"] = CPU
        moved = move(tensor, *(CPU if is_npu(arg) else arg for arg in args), **kwargs)
        return moved.clone() if moved is tensor and kwargs.get("non_blocking") else moved

    vars(torch).update(Event=Event, Stream=Stream)
    for name, method in {
        "to": to,
        "record_stream": do_nothing,
        "is_pinned": returning(True),
    }.items():
        setattr(torch.Tensor, name, method)
    add_module("torch_npu._inductor")
    # A router's product of 16-bit inputs in fp32, which torch has for accelerators alone.
    torch.library.impl("aten::mm.dtype", "CPU", lambda a, b, dtype: a.to(dtype) @ b.to(dtype))


def keep_new_tensors_on_cpu() -> None:
    """Makes the factory functions take `device="npu"` and `pin_memory=True`."""

    def on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
        @functools.wraps(factory)
        def create(*args: Any, **kwargs: Any) -> torch.Tensor:
            kwargs.pop("pin_memory", None)
            if is_npu(kwargs.get("device")):
                kwargs["device"] = CPU
            elif memory.open_pools and kwargs.get("device") == "cpu":
                with _disable_current_modes():  # The CPU's own memory does not go to sleep.
                    return factory(*args, **kwargs)
            return factory(*args, **kwargs)

        return create

    for name in ("arange", "empty", "full", "ones", "tensor", "zeros"):
        setattr(torch, name, on_cpu(getattr(torch, name)))


class TorchWithoutNpu:
    """Stands for `torch` in a host module that spells out `torch.device("npu")`."""

    def __init__(self) -> None:
        members = {**vars(sys.modules["torch_npu.npu"]), "is_available": returning(True)}
        self.npu = SimpleNamespace(**members)

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)

    def device(self, name: Any, *index: Any) -> torch.device:
        return CPU if is_npu(name) or str(name).startswith("cpu") else torch.device(name, *index)
