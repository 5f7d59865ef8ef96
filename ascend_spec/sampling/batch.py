"""Defines the sampling parameters of a batch of requests, and uploads tensors."""

from typing import Any, get_args

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike
from torch import Tensor

from ascend_spec.ops.interface import GREEDY_BELOW, Batch, Hints, Method
from ascend_spec.sampling.checks import FLOAT_DTYPES, INDEX_DTYPES, check_tensor, check_values

_TENSORS = ("temperature", "seeds", "positions", "top_k", "top_p", "min_p")


class SamplingBatch(Batch):
    """Holds the sampling parameters of B requests, in tensors of shape [B] on one device.

    CPU tensors are checked, and the fast paths follow from their values; `to` carries that to a
    device. Device tensors are never read on the CPU: a bad value there fails its request.

    Args:
        temperature: below 1e-5 is greedy. Greedy and sampled requests mix freely.
        seeds: int64.
        positions: int64; the sequence index of the first token that the verifying step emits.
        top_k, top_p, min_p: 0, 1.0 and 0.0 switch a filter off for a request.
        method: "standard", "block" or "coupled", for drafting and verifying alike.
        hints: for host adapters, which vouch for the values themselves.

    Example:
        >>> batch = SamplingBatch(
        ...     temperature=torch.tensor([0.7, 0.0]),
        ...     seeds=torch.tensor([7, 8]),
        ...     positions=torch.tensor([12, 40]),
        ...     top_p=torch.tensor([0.9, 1.0]),
        ... )
        >>> len(batch)
        2
    """

    def __init__(
        self,
        *,
        temperature: Tensor,
        seeds: Tensor,
        positions: Tensor,
        top_k: Tensor | None = None,
        top_p: Tensor | None = None,
        min_p: Tensor | None = None,
        method: Method = "standard",
        hints: Hints | None = None,
    ) -> None:
        if method not in get_args(Method):
            raise ValueError(f"method must be one of {get_args(Method)}, got {method!r}")
        check_tensor("temperature", temperature, ["B"], FLOAT_DTYPES)
        shape, device = temperature.shape, temperature.device
        check_tensor("seeds", seeds, shape, [torch.int64], device)
        check_tensor("positions", positions, shape, [torch.int64], device)
        temperature = temperature.float()
        if top_k is not None:
            check_tensor("top_k", top_k, shape, INDEX_DTYPES, device)
        if top_p is not None:
            check_tensor("top_p", top_p, shape, FLOAT_DTYPES, device)
            top_p = top_p.float()
        if min_p is not None:
            check_tensor("min_p", min_p, shape, FLOAT_DTYPES, device)
            min_p = min_p.float()

        if hints is None and device.type == "cpu":
            _check_ranges(temperature, positions, top_k, top_p, min_p)
            sampled = temperature >= GREEDY_BELOW
            top_k = _if_used(top_k, 0, sampled)
            top_p = _if_used(top_p, 1, sampled)
            min_p = _if_used(min_p, 0, sampled)
            hints = _hints(top_k, sampled)
        super().__init__(
            temperature=temperature,
            seeds=seeds,
            positions=positions,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            method=method,
            hints=hints or Hints(),
        )

    def to(self, device: torch.device | str) -> "SamplingBatch":
        """Returns the same batch on `device`, with its fast paths."""
        tensors: dict[str, Any] = {
            name: to_device(tensor, torch.device(device))
            for name in _TENSORS
            if (tensor := getattr(self, name)) is not None
        }
        return SamplingBatch(**tensors, method=self.method, hints=self.hints)


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Returns `tensor` on `device`. An upload is pinned, so it does not wait for queued work."""
    if tensor.is_cpu and device.type not in ("cpu", "meta"):
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def upload(values: ArrayLike, device: torch.device, dtype: DTypeLike = np.int64) -> Tensor:
    return to_device(torch.from_numpy(np.asarray(values, dtype=dtype)), device)


def check_batch(batch: object) -> None:
    if not isinstance(batch, SamplingBatch):
        raise TypeError(f"batch must be a SamplingBatch, got {type(batch).__name__}")


def _check_ranges(
    temperature: Tensor,
    positions: Tensor,
    top_k: Tensor | None,
    top_p: Tensor | None,
    min_p: Tensor | None,
) -> None:
    finite = (temperature >= 0) & temperature.isfinite()
    check_values("temperature", temperature, finite, "finite and at least 0")
    check_values("positions", positions, positions >= 0, "at least 0")
    if top_k is not None:
        check_values("top_k", top_k, top_k >= 0, "at least 0, which switches it off")
    if top_p is not None:
        check_values("top_p", top_p, (top_p > 0) & (top_p <= 1), "above 0 and at most 1")
    if min_p is not None:
        check_values("min_p", min_p, (min_p >= 0) & (min_p <= 1), "between 0 and 1")


def _if_used(values: Tensor | None, off: int, sampled: Tensor) -> Tensor | None:
    return values if values is not None and (values[sampled] != off).any() else None


def _hints(top_k: Tensor | None, sampled: Tensor) -> Hints:
    ceiling = None if top_k is None else int(top_k[sampled].max())
    return Hints(
        all_greedy=not sampled.any(),
        none_greedy=bool(sampled.all()),
        max_top_k=ceiling if top_k is not None and top_k[sampled].all() else None,
        top_k_ceiling=ceiling,
    )
