"""`torch.npu`: streams, events and memory for a device whose work is done when its call returns."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import torch

from ascend_spec.emulator.modules import add_module, do_nothing

CPU = torch.device("cpu")
MEMORY_BYTES = 64 << 30
SOC_VERSION_910B = 220


class Event:
    __init__ = record = wait = reset = synchronize = do_nothing

    def query(self) -> bool:
        return True


class Stream:
    __init__ = wait_stream = wait_event = synchronize = do_nothing

    def record_event(self, event: Event | None = None) -> Event:
        return event or Event()


def returning(value: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


def is_npu(device: object) -> bool:
    return isinstance(device, str) and device.startswith("npu")


def install() -> None:
    stream = Stream()
    npu = add_module(
        "torch_npu.npu",
        Event=Event,
        ExternalEvent=Event,
        Stream=Stream,
        NPUGraph=type("NPUGraph", (), {}),
        config=SimpleNamespace(),
        current_stream=returning(stream),
        default_stream=returning(stream),
        stream=lambda stream: nullcontext(),
        current_device=returning(CPU),
        device_count=returning(8),
        # Libraries that see an available NPU move their own tensors to it.
        is_available=returning(False),
        is_current_stream_capturing=returning(False),
        get_soc_version=returning(SOC_VERSION_910B),
        get_device_name=returning("emulated Ascend 910B"),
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
    add_module("torch_npu.npu.memory", NPUPluggableAllocator=object)
    vars(torch)["npu"] = npu
    vars(torch.version)["cann"] = None
    torch.accelerator.synchronize = returning(None)  # Dynamo wants a function of its own.

    # Both give a copy, as they do on a device.
    for name in ("npu", "pin_memory"):
        setattr(torch.Tensor, name, lambda tensor, *args, **kwargs: tensor.clone())


def keep_new_tensors_on_cpu() -> None:
    """Make the factory functions take `device="npu"` and `pin_memory=True`."""

    def on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
        @functools.wraps(factory)
        def create(*args: Any, **kwargs: Any) -> torch.Tensor:
            kwargs.pop("pin_memory", None)
            if is_npu(kwargs.get("device")):
                kwargs["device"] = CPU
            return factory(*args, **kwargs)

        return create

    for name in ("arange", "empty", "full", "ones", "tensor", "zeros"):
        setattr(torch, name, on_cpu(getattr(torch, name)))


class TorchWithoutNpu:
    """Stands for `torch` in a host module that spells out `torch.device("npu")`."""

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)

    def device(self, name: Any, *index: Any) -> torch.device:
        return CPU if is_npu(name) else torch.device(name, *index)
