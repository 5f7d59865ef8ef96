"""Gives ranks that each have a scheduler, as under `external_launcher`, the same time."""

import time

import torch
import torch.distributed as dist
from vllm.distributed import get_pcp_group, get_pp_group, get_tp_group


def first_ranks_time() -> float:
    """Returns the time on the engine's first rank. All its ranks must call this in step."""
    now = torch.tensor(time.perf_counter(), dtype=torch.float64, device="cpu")
    for group in (get_tp_group(), get_pcp_group(), get_pp_group()):
        if group.world_size > 1:
            dist.broadcast(now, src=group.first_rank, group=group.cpu_group)
    return float(now)
