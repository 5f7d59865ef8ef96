"""Replaces the kernels that join attention over the shares of a context that ranks hold."""

import torch
from torch import Tensor


def pack(
    output: Tensor, log_totals: Tensor, ranks: int, scatter_dim: int, **absent: None
) -> Tensor:
    """Returns [ranks, a rank's heads or tokens, the other, width + 1]: what each rank is sent."""
    if given := [name for name, value in absent.items() if value is not None]:
        raise NotImplementedError(f"the NPU emulator has no context parallelism with {given[0]}")
    packed = torch.cat([output.float(), log_totals], dim=-1).movedim(scatter_dim, 0)
    return packed.unflatten(0, (ranks, -1)).contiguous()


def combine(
    shares: Tensor,
    head_dim: int,
    scatter_dim: int,
    return_lse: bool = False,
    local_output: Tensor | None = None,
    local_lse: Tensor | None = None,
) -> Tensor:
    """Weighs each share by its softmax's total. A rank without keys has none."""
    if local_output is not None and local_lse is not None:
        shares = torch.cat([shares, pack(local_output, local_lse, 1, scatter_dim)])
    outputs, log_totals = shares.split([head_dim, 1], dim=-1)
    weights = log_totals.softmax(0).where(log_totals != -torch.inf, 0)
    parts = [(outputs * weights).sum(0), log_totals.logsumexp(0)]
    return torch.cat(parts[: 1 + return_lse], dim=-1).movedim(0, scatter_dim).contiguous()
