"""What the device can do, and what the ranks that sample the same requests must agree on."""

from importlib import import_module
from typing import TypeVar

import torch.distributed as dist

Value = TypeVar("Value")


def device_has_nan() -> bool:
    """A 310P saturates instead, as does any chip with INF_NAN_MODE_ENABLE=0."""
    return bool(import_module("torch_npu.npu.utils").is_support_inf_nan())


def synchronize() -> None:
    import_module("torch_npu").npu.synchronize()


def first_among_ranks(value: Value | None) -> Value | None:
    """The lowest rank's value that is not None. Every rank must call it."""
    from vllm.distributed import get_pcp_group, get_tp_group

    for group in (get_tp_group(), get_pcp_group()):
        if group.world_size > 1:
            values: list[Value | None] = [None] * group.world_size
            dist.all_gather_object(values, value, group=group.cpu_group)
            value = next((found for found in values if found is not None), None)
    return value
