"""Moves tokens between the replicated layout of tensor parallelism and per-rank slices."""

import torch.distributed as dist
from torch import Tensor

from ascend_spec.sampling.checks import check_int


def split_inputs_tp_to_sp(
    x: Tensor, rank: int, world_size: int, *, out: Tensor | None = None
) -> Tensor:
    """Returns this rank's slice of the tokens. All ranks hold `x`, so nothing is communicated.

    Args:
        x: [T, ...].
        rank: counts within the group.
        out: where to write, as a graph needs its inputs at fixed addresses. If it is longer than
            a slice needs to be, every rank's slice has its length.

    Returns:
        `out`, or a new [ceil(T / world_size), ...]. The last slices are padded with zeros.

    Example:
        >>> [split_inputs_tp_to_sp(torch.tensor([1, 2, 3]), rank, 2) for rank in (0, 1)]
        [tensor([1, 2]), tensor([3, 0])]
    """
    _check_tokens("x", x)
    check_int("world_size", world_size, 1)
    check_int("rank", rank, 0, world_size - 1)
    length = -(-x.shape[0] // world_size)
    if out is None:
        out = x.new_empty(length, *x.shape[1:])
    _check_tokens("out", out)
    if len(out) < length or out.shape[1:] != x.shape[1:]:
        raise ValueError(f"out must hold {[length, *x.shape[1:]]}, got {list(out.shape)}")
    tokens = x[rank * len(out) : (rank + 1) * len(out)]
    out[: len(tokens)] = tokens
    out[len(tokens) :] = 0
    return out


def gather_outputs_sp_to_tp(
    shard: Tensor, num_tokens: int, group: "dist.ProcessGroup | None" = None
) -> Tensor:
    """Gathers the ranks' slices of the tokens, which undoes `split_inputs_tp_to_sp`.

    Every rank of `group`, by default the world, must call it.

    Returns:
        [num_tokens, ...] on every rank: the group's slices in order, without their padding.

    Example:
        On each of two ranks, `x` comes back from
        `gather_outputs_sp_to_tp(split_inputs_tp_to_sp(x, rank, 2), len(x))`.
    """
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
