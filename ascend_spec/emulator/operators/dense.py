"""Emulates norms, activations, rotary embeddings and matrix products."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import silu

from ascend_spec.emulator.operators.registry import CUSTOM, TORCH_NPU, stands_for


@stands_for(TORCH_NPU)
def npu_rms_norm(x: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    wide = x.float()
    inverse_rms = (wide.square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return (wide * inverse_rms).to(x.dtype) * gamma, inverse_rms


@stands_for(TORCH_NPU)
def npu_add_rms_norm(
    x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-6
) -> tuple[Tensor, Tensor, Tensor]:
    total = x1 + x2
    return *npu_rms_norm(total, gamma, epsilon), total


@stands_for(CUSTOM)
def npu_add_rms_norm_bias(
    x1: Tensor, x2: Tensor, gamma: Tensor, beta: Tensor | None = None, epsilon: float = 1e-6
) -> tuple[Tensor, Tensor, Tensor]:
    normed, inverse_rms, total = npu_add_rms_norm(x1, x2, gamma, epsilon)
    return normed if beta is None else normed + beta, inverse_rms, total


@stands_for(CUSTOM)
def npu_gemma_rms_norm(x: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    return npu_rms_norm(x, gamma + 1, epsilon)


@stands_for(TORCH_NPU)
def npu_swiglu(x: Tensor, dim: int = -1) -> Tensor:
    gate, up = x.chunk(2, dim)
    return silu(gate) * up


def clamped_swiglu(x: Tensor, limit: float | None) -> Tensor:
    """Applies SwiGLU to inputs that are cut off at `limit`, unless that is 0 or None."""
    gate, up = x.chunk(2, -1)
    return silu(gate.clamp(max=limit)) * up.clamp(-limit, limit) if limit else npu_swiglu(x)


@stands_for(TORCH_NPU, only={"interleaved": [False], "dim": [-1]})
def npu_clipped_swiglu(x: Tensor, *, limit: float, alpha: float = 1.702, bias: float = 1) -> Tensor:
    gate, up = x.float().chunk(2, -1)
    gate = gate.clamp(max=limit)
    return (gate * (alpha * gate).sigmoid() * (up.clamp(-limit, limit) + bias)).to(x.dtype)


@stands_for(TORCH_NPU, ignores="customize_dtype input_dtype")
def npu_format_cast(x: Tensor, acl_format: int) -> Tensor:
    """Returns `x` as it is: a format changes the layout in device memory and no value."""
    return x


@stands_for(TORCH_NPU)
def _npu_matmul_add_fp32(x: Tensor, weight: Tensor, c: Tensor) -> None:
    c += x.float().T @ weight.float()


@stands_for(TORCH_NPU, only={"perm_x2": [(0, 1, 2)], "batch_split_factor": [1]})
def npu_transpose_batchmatmul(
    input: Tensor, weight: Tensor, *, perm_y: Sequence[int], perm_x1: Sequence[int] = (0, 1, 2)
) -> Tensor:
    return (input.permute(*perm_x1) @ weight).permute(*perm_y).contiguous()


@stands_for(CUSTOM)
def batch_matmul_transpose(x: Tensor, weight: Tensor, out: Tensor) -> None:
    out.copy_(npu_transpose_batchmatmul(x, weight, perm_x1=(1, 0, 2), perm_y=(1, 0, 2)))


@stands_for(TORCH_NPU, only={"reduce_op": ["sum"]}, ignores="comm_turn comm_mode")
def npu_mm_reduce_scatter_base(
    x: Tensor,
    x2: Tensor,
    hcom: str,
    world_size: int,
    *,
    x1_scale: Tensor | None = None,
    x2_scale: Tensor | None = None,
    output_dtype: torch.dtype | None = None,
) -> Tensor:
    from vllm.distributed import get_tp_group

    if x1_scale is None or x2_scale is None:
        return get_tp_group().reduce_scatter(x @ x2, 0)
    product = (x.float() @ x2.float()) * x1_scale.view(-1, 1) * x2_scale
    return get_tp_group().reduce_scatter(product.to(output_dtype), 0)


@stands_for(TORCH_NPU)
def _npu_rotary_embedding(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox_style: bool,
) -> None:
    if len(positions) != len(query):
        raise ValueError(f"_npu_rotary_embedding: {len(positions)} positions, {len(query)} tokens")
    cos, sin = cos_sin_cache.index_select(0, positions)[:, None].chunk(2, dim=-1)
    for tensor in (query, key):
        heads = tensor.view(len(tensor), -1, head_size)
        real, imaginary = (
            heads.chunk(2, dim=-1) if is_neox_style else (heads[..., ::2], heads[..., 1::2])
        )
        rotated_real = real * cos - imaginary * sin
        imaginary.copy_(imaginary * cos + real * sin)
        real.copy_(rotated_real)


@stands_for(TORCH_NPU, only={"mrope_section": [[0, 0, 0]], "cache_mode": ["default"]})
def npu_mrope(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    cos_sin_cache: Tensor,
    head_size: int,
    *,
    rotary_mode: str = "half",
) -> tuple[Tensor, Tensor]:
    """Applies the rotary embedding to the query and the key, in place.

    So does the Triton kernel that a device runs in its stead, and DFlash relies on that.
    """
    width = cos_sin_cache.shape[-1]  # A head's further dimensions are not rotated.
    q, k = (heads.view(len(heads), -1, head_size)[..., :width] for heads in (query, key))
    _npu_rotary_embedding(positions, q, k, width, cos_sin_cache, rotary_mode == "half")
    return query, key


@stands_for(TORCH_NPU)
def npu_rotary_mul(x: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half") -> Tensor:
    """Rotates the pairs (i, i + half), or neighbours, by the cosines `r1` and the sines `r2`."""
    if rotary_mode == "interleave":
        return x * r1 + torch.stack([-x[..., 1::2], x[..., ::2]], dim=-1).flatten(-2) * r2
    real, imaginary = x.chunk(2, dim=-1)
    return x * r1 + torch.cat([-imaginary, real], dim=-1) * r2


@stands_for(TORCH_NPU)
def npu_interleave_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Applies the rotary embedding to an input that pairs neighbours. The output is in halves."""
    return npu_rotary_mul(x.unflatten(-1, (-1, 2)).mT.flatten(-2), cos, sin)


@stands_for(TORCH_NPU)
def npu_top_k_top_p(logits: Tensor, p: Tensor | None = None, k: Tensor | None = None) -> Tensor:
    from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch

    return apply_top_k_top_p_pytorch(logits.clone(), k, p)
