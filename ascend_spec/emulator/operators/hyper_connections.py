"""Emulates DeepSeek-V4's residual, which is several streams that each sublayer mixes."""

import torch
from torch import Tensor

from ascend_spec.emulator.operators.dense import npu_rms_norm
from ascend_spec.emulator.operators.registry import CUSTOM, stands_for


@stands_for(CUSTOM)
def npu_hc_pre_v3(
    x: Tensor,
    hc_fn: Tensor,
    hc_scale: Tensor,
    hc_base: Tensor,
    pre_mix: Tensor | None,
    *,
    hc_mult: int,
    hc_sinkhorn_iters: int,
    norm_eps: float,
    hc_eps: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the sublayer's input, its output's weights, the streams' mixing, and their weights.

    Sinkhorn's iteration makes the rows and the columns of that mixing sum to about 1. The input
    is the streams' sum by `pre_mix`, if there is one.
    """
    normed, _ = npu_rms_norm(x.flatten(-2).float(), torch.ones(()), norm_eps)
    sizes = [hc_mult, hc_mult, hc_mult**2]
    parts = zip((normed @ hc_fn.T).split(sizes, -1), hc_scale, hc_base.split(sizes), strict=True)
    reads, writes, mixing = (part * scale + base for part, scale, base in parts)
    mixing = mixing.unflatten(-1, (hc_mult, hc_mult)).softmax(-1) + hc_eps
    for dim in [-2, *[-1, -2] * (hc_sinkhorn_iters - 1)]:
        mixing = mixing / (mixing.sum(dim, keepdim=True) + hc_eps)
    reads = reads.sigmoid() + hc_eps
    joined = ((reads if pre_mix is None else pre_mix)[..., None] * x).sum(-2)
    return joined.to(x.dtype), 2 * writes.sigmoid(), mixing, reads


@stands_for(CUSTOM)
def npu_hc_pre_v2(
    x: Tensor,
    hc_fn: Tensor,
    hc_scale: Tensor,
    hc_base: Tensor,
    hc_mult: int,
    hc_sinkhorn_iters: int,
    norm_eps: float,
    hc_eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    return npu_hc_pre_v3(
        *(x, hc_fn, hc_scale, hc_base, None),
        hc_mult=hc_mult,
        hc_sinkhorn_iters=hc_sinkhorn_iters,
        norm_eps=norm_eps,
        hc_eps=hc_eps,
    )[:3]


@stands_for(CUSTOM)
def npu_hc_post(x: Tensor, residual: Tensor, post: Tensor, comb: Tensor) -> Tensor:
    return (post[..., None] * x[..., None, :] + comb.mT @ residual.float()).to(x.dtype)
