"""Asks what the device can do, and lets an engine's ranks agree."""

from importlib import import_module
from typing import TypeVar

import torch.distributed as dist

Value = TypeVar("Value")


def device_has_nan() -> bool:
    """Returns False for a 310P, which saturates, and for any chip with INF_NAN_MODE_ENABLE=0."""
    return bool(import_module("torch_npu.npu.utils").is_support_inf_nan())


def synchronize() -> None:
    import_module("torch_npu").npu.synchronize()


def free_memory() -> int:
    """Returns the fewest free bytes on any rank of this pipeline stage. They must all call it."""
    return min(of_all_ranks(int(import_module("torch_npu").npu.mem_get_info()[0])))


def first_among_ranks(value: Value | None, all_stages: bool = False) -> Value | None:
    """Returns the lowest rank's value that is not None. Every rank of this stage must call it."""
    return next((found for found in of_all_ranks(value, all_stages) if found is not None), None)


def of_all_ranks(value: Value, all_stages: bool = False) -> list[Value]:
    """Returns every rank's value, in their order. Every rank of this stage must call it."""
    from vllm.distributed import get_pcp_group, get_pp_group, get_tp_group

    values = [value]
    for group in (get_tp_group(), get_pcp_group(), *[get_pp_group()] * all_stages):
        if group.world_size > 1:
            gathered = [values] * group.world_size
            dist.all_gather_object(gathered, values, group=group.cpu_group)
            values = [found for part in gathered for found in part]
    return values
