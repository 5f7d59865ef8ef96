"""Moving tokens between the replicated layout of tensor parallelism and per-rank slices."""

import torch.distributed as dist
from torch import Tensor

from ascend_spec.checks import check_int


def split_inputs_tp_to_sp(x: Tensor, rank: int, world_size: int) -> Tensor:
    """This rank's slice of the tokens: [T, ...] -> a new [ceil(T / world_size), ...].

    Every rank holds all of `x`, so nothing is communicated. The last slices are padded with
    zeros. `rank` counts within the group.
    """
    _check_tokens("x", x)
    check_int("world_size", world_size, 1)
    check_int("rank", rank, 0, world_size - 1)
    return fill_shard(x.new_empty(-(-x.shape[0] // world_size), *x.shape[1:]), x, rank)


def fill_shard(shard: Tensor, x: Tensor, rank: int) -> Tensor:
    """The split into a given buffer, for graphs, which need their inputs at fixed addresses."""
    length = shard.shape[0]
    own = x[rank * length : (rank + 1) * length]
    shard[: own.shape[0]] = own
    shard[own.shape[0] :] = 0
    return shard


def gather_outputs_sp_to_tp(
    shard: Tensor, num_tokens: int, group: "dist.ProcessGroup | None" = None
) -> Tensor:
    """The inverse of the split: gather the group's slices and drop the padding."""
    _check_tokens("shard", shard)
    padded_length = shard.shape[0] * dist.get_world_size(group)
    check_int("num_tokens", num_tokens, 0, padded_length)
    gathered = shard.new_empty(padded_length, *shard.shape[1:])
    dist.all_gather_into_tensor(gathered, shard.contiguous(), group=group)
    return gathered[:num_tokens]


def _check_tokens(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.ndim == 0:
        raise ValueError(f"{name} must have shape [tokens, ...], got a scalar")
