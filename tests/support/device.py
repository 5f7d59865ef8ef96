"""Lets tests that hold CPU tensors run a back end on real hardware, where there is any."""

from dataclasses import fields, is_dataclass

import torch

from ascend_spec import emulator
from ascend_spec.tools.cli.device import has_npu

ACCELERATOR = None
if not emulator.is_active() and (has_npu() or torch.cuda.is_available()):
    ACCELERATOR = torch.device("npu" if has_npu() else "cuda")


def moved(value, device):
    """With the same strides and offsets, so that views stay as awkward as they were."""
    if isinstance(value, torch.Tensor):
        storage = value.new_empty(0).set_(value.untyped_storage()).to(device)
        return storage.as_strided(value.shape, value.stride(), value.storage_offset())
    if isinstance(value, tuple):
        return tuple(moved(item, device) for item in value)
    if is_dataclass(value):
        return type(value)(
            **{field.name: moved(getattr(value, field.name), device) for field in fields(value)}
        )
    return value


class OnAccelerator:
    def __init__(self, backend):
        self.name, self.inner = backend.name, backend

    def __getattr__(self, method):
        def call(*args, **kwargs):
            kwargs = {name: moved(value, ACCELERATOR) for name, value in kwargs.items()}
            return moved(getattr(self.inner, method)(*moved(args, ACCELERATOR), **kwargs), "cpu")

        return call

    def mask(self, logits, *rest):
        on_device = moved(logits, ACCELERATOR)
        self.inner.mask(on_device, *moved(rest, ACCELERATOR))
        logits.copy_(on_device)

    def look_up(self, contexts, *rest):
        on_device = moved(contexts, ACCELERATOR)
        result = self.inner.look_up(on_device, *moved(rest, ACCELERATOR))
        contexts.tokens.copy_(on_device.tokens)
        contexts.lengths.copy_(on_device.lengths)
        return moved(result, "cpu")
