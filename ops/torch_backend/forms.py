"""Spells a few common operations so that CANN keeps them off its slow AI CPU, on every chip."""

from functools import cache

import torch
from torch import Tensor

from ascend_spec.ops.torch_backend.tiles import indices

# Batch invariance replaces `torch.sum` and `Tensor.sum` with a function that takes no `out`, and on
# some hosts no `dtype`. On others it breaks a sum without dimensions.
aten_sum = torch.ops.aten.sum


def constant(value: int, like: Tensor, dtype: torch.dtype = torch.int64) -> Tensor:
    """Returns [1] with a value from 0 to `MAX_VOCAB`, without a launch. Never write to it."""
    return indices(value + 1, like.device, dtype)[value:]


@cache
def real(value: float, device: torch.device) -> Tensor:
    """Returns [1] with a value in fp32. For a Python float, `where` would take one more launch."""
    return torch.tensor([value], dtype=torch.float32, device=device)


@cache
def integer(value: int, device: torch.device) -> Tensor:
    """Does the same in int64."""
    return torch.tensor([value], device=device)


def quotient(values: Tensor, divisor: int, dtype: torch.dtype = torch.int32) -> Tensor:
    """Returns `values // divisor`. A device may divide in fp32, so only those below 2^24 are exact.

    A 310P divides only int32 on its vector cores, and a Python int would make that int64.
    """
    out = torch.empty_like(values, dtype=dtype)
    return torch.floor_divide(values.int(), constant(divisor, values, torch.int32), out=out)


def store(target: Tensor, at: Tensor, values: Tensor) -> Tensor:
    """Does `target[at] = values`, for a contiguous target in a float dtype or int32.

    `at` is not negative. The plain form leaves a 310P's vector cores for all but the fewest values.
    """
    values = values.expand(*at.shape, *target.shape[1:]).flatten(0, at.ndim - 1)
    return target.index_copy_(0, at.flatten().long(), values)


def flat_places(columns: Tensor, width: int) -> Tensor:
    """Returns where [rows, n] columns lie in a flattened [rows, width].

    With them, `store` stands for a scatter, which a 310P does on its AI CPU for few or long rows.
    """
    return torch.add(columns, indices(len(columns), columns.device)[:, None], alpha=width)
