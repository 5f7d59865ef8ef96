"""Checks the public functions' arguments. Every message starts with the argument's name."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ascend_spec.ops.noise import MAX_VOCAB

MAX_ROWS = 1 << 20  # The kernels number their units of work in 32 bits.
LOGIT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
FLOAT_DTYPES = (*LOGIT_DTYPES, torch.float64)
INDEX_DTYPES = (torch.int32, torch.int64)


def check_tensor(
    name: str,
    value: object,
    shape: Sequence[int | str],
    dtypes: Sequence[torch.dtype],
    device: torch.device | None = None,
) -> None:
    """Raises unless `value` is a tensor of this shape, dtype and device.

    A string in `shape` names a dimension of any size.
    """
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.dtype not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(map(str, dtypes))}, got {value.dtype}")
    if value.ndim != len(shape) or any(
        not isinstance(wanted, str) and wanted != size
        for wanted, size in zip(shape, value.shape, strict=True)
    ):
        wanted_shape = ", ".join(map(str, shape))
        raise ValueError(f"{name} must have shape [{wanted_shape}], got {list(value.shape)}")
    if device is not None and value.device != device:
        raise ValueError(f"{name} is on {value.device}, but the batch is on {device}")


def check_logits(
    name: str, logits: Tensor, shape: Sequence[int | str], device: torch.device
) -> None:
    check_tensor(name, logits, shape, LOGIT_DTYPES, device)
    if not 1 <= logits.shape[-1] <= MAX_VOCAB:
        raise ValueError(
            f"{name} must have a vocabulary of 1 to {MAX_VOCAB:,}, got {logits.shape[-1]:,}"
        )
    if (rows := logits.shape[:-1].numel()) > MAX_ROWS:
        raise ValueError(f"{name} may have {MAX_ROWS:,} rows at most, got {rows:,}")


def check_values(name: str, values: Tensor, valid: Tensor, requirement: str) -> None:
    """Raises for the first of `values` that is not `valid`. On a device this would sync."""
    if not valid.all():
        index = int(valid.flatten().int().argmin())
        value = values.flatten()[index].item()
        raise ValueError(f"{name} must be {requirement}, got {value} at index {index}")


def check_int(name: str, value: object, low: int, high: int | None = None) -> None:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} must be an int, got {type(value).__name__}")
    if value < low or (high is not None and value > high):
        limit = f"at least {low}" if high is None else f"between {low} and {high}"
        raise ValueError(f"{name} must be {limit}, got {value}")
