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


def free_memory() -> int:
    """The fewest bytes on any rank. Every rank must call it."""
    return min(_of_all_ranks(int(import_module("torch_npu").npu.mem_get_info()[0])))


def first_among_ranks(value: Value | None) -> Value | None:
    """The lowest rank's value that is not None. Every rank must call it."""
    return next((found for found in _of_all_ranks(value) if found is not None), None)


def _of_all_ranks(value: Value) -> list[Value]:
    from vllm.distributed import get_pcp_group, get_tp_group

    values = [value]
    for group in (get_tp_group(), get_pcp_group()):
        if group.world_size > 1:
            gathered = [values] * group.world_size
            dist.all_gather_object(gathered, values, group=group.cpu_group)
            values = [found for part in gathered for found in part]
    return values
