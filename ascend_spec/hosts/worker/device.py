"""Asks what the device can do, and lets an engine's ranks agree."""

from contextlib import suppress
from importlib import import_module
from typing import TypeVar

import torch.distributed as dist

Value = TypeVar("Value")


def device_has_nan() -> bool:
    """Returns False for a 310P, which saturates, and for any chip with INF_NAN_MODE_ENABLE=0."""
    return bool(import_module("torch_npu.npu.utils").is_support_inf_nan())


def synchronize() -> None:
    import_module("torch_npu").npu.synchronize()


def end_failed_capture(pool: object) -> None:
    """Tells torch_npu's allocator and generator that a capture is over. It does so only on success.

    Otherwise the first refuses to free its cache, and the second to draw.
    """
    torch_npu = import_module("torch_npu")
    device, members = torch_npu.npu.current_device(), vars(torch_npu._C)
    end = members.get("_npu_endAllocateToPool") or members["_npu_endAllocateCurrentStreamToPool"]
    with suppress(RuntimeError):  # If the failure came before or after that part.
        end(device, pool)
    generator = torch_npu.npu.default_generators[device]
    generator.graphsafe_set_state(generator.clone_state())


def free_memory() -> int:
    """Returns the fewest free bytes on any rank of this pipeline stage. They must all call it."""
    return min(of_all_ranks(int(import_module("torch_npu").npu.mem_get_info()[0])))


def first_among_ranks(value: Value | None, **further: bool) -> Value | None:
    """Returns the lowest rank's value that is not None. It takes what `of_all_ranks` does."""
    return next((found for found in of_all_ranks(value, **further) if found is not None), None)


def of_all_ranks(value: Value, all_stages: bool = False, all_replicas: bool = False) -> list[Value]:
    """Returns every rank's value, in their order. Every rank of this stage must call it.

    The flags add the other pipeline stages, and the other data-parallel ranks.
    """
    from vllm.distributed import get_dp_group, get_pcp_group, get_pp_group, get_tp_group

    groups = [get_tp_group(), get_pcp_group()]
    if all_stages:
        groups.append(get_pp_group())
    if all_replicas:
        groups.append(get_dp_group())
    values = [value]
    for group in groups:
        if group.world_size > 1:
            gathered = [values] * group.world_size
            dist.all_gather_object(gathered, values, group=group.cpu_group)
            values = [found for part in gathered for found in part]
    return values
