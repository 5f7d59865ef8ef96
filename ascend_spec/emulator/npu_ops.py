"""The `torch_npu` operators that dense models need, with the real ones' argument names."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention, silu

from ascend_spec.emulator import graphs

_NO_MASK, _CAUSAL = 0, 3


def npu_rms_norm(x: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    wide = x.float()
    inverse_rms = (wide.square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return (wide * inverse_rms).to(x.dtype) * gamma, inverse_rms


def npu_add_rms_norm(
    x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-6
) -> tuple[Tensor, Tensor, Tensor]:
    total = x1 + x2
    return *npu_rms_norm(total, gamma, epsilon), total


def npu_swiglu(x: Tensor, dim: int = -1) -> Tensor:
    gate, up = x.chunk(2, dim)
    return silu(gate) * up


def npu_format_cast(x: Tensor, acl_format: int, **options: Any) -> Tensor:
    """A format changes the layout in device memory and no value."""
    return x


def _npu_matmul_add_fp32(x: Tensor, weight: Tensor, c: Tensor) -> None:
    c += x.float().T @ weight.float()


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
    cos, sin = cos_sin_cache[positions.long(), None].chunk(2, dim=-1)
    for tensor in (query, key):
        heads = tensor.view(len(tensor), -1, head_size)
        real, imaginary = (
            heads.chunk(2, dim=-1) if is_neox_style else (heads[..., ::2], heads[..., 1::2])
        )
        rotated_real = real * cos - imaginary * sin
        imaginary.copy_(imaginary * cos + real * sin)
        real.copy_(rotated_real)


def _npu_reshape_and_cache(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_indices: Tensor
) -> None:
    tokens = (slot_indices >= 0).nonzero()[:, 0]
    slots = slot_indices[tokens].long()
    at = slots // key_cache.shape[1], slots % key_cache.shape[1]
    key_cache[at], value_cache[at] = key[tokens], value[tokens]


def npu_scatter_pa_kv_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    **mode: Any,
) -> None:
    _npu_reshape_and_cache(key, value, key_cache, value_cache, slot_mapping)


def npu_top_k_top_p(logits: Tensor, p: Tensor | None = None, k: Tensor | None = None) -> Tensor:
    from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch

    return apply_top_k_top_p_pytorch(logits.clone(), k, p)


def npu_fused_infer_attention_score(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    actual_seq_lengths: Sequence[int],
    actual_seq_lengths_kv: Sequence[int],
    num_heads: int,
    num_key_value_heads: int,
    scale: float,
    input_layout: str,
    sparse_mode: int = _NO_MASK,
    block_table: Tensor | None = None,
    block_size: int = 0,
    atten_mask: Tensor | None = None,
) -> tuple[Tensor, None]:
    """Query lengths are cumulative. Key lengths are too, unless the keys are paged."""
    if input_layout != "TND" or sparse_mode not in (_NO_MASK, _CAUSAL):
        raise NotImplementedError(
            "the NPU emulator has no torch_npu.npu_fused_infer_attention_score with "
            f"{input_layout=} and {sparse_mode=}"
        )
    output = torch.zeros_like(query)
    query_ends = [0, *map(int, actual_seq_lengths)]
    key_ends = [0, *map(int, actual_seq_lengths_kv)]
    for request in range(min(len(query_ends), len(key_ends)) - 1):
        tokens = slice(query_ends[request], query_ends[request + 1])
        if block_table is None:
            context = slice(key_ends[request], key_ends[request + 1])
            keys, values = key[context], value[context]
        else:
            length = key_ends[request + 1]
            blocks = block_table[request, : -(-length // block_size)].long()
            shape = (len(blocks) * block_size, num_key_value_heads, query.shape[-1])
            keys, values = key[blocks].view(shape)[:length], value[blocks].view(shape)[:length]
        if len(query[tokens]) and len(keys):
            output[tokens] = _attend(query[tokens], keys, values, scale, sparse_mode == _CAUSAL)
    return output, None


def _attend(query: Tensor, key: Tensor, value: Tensor, scale: float, causal: bool) -> Tensor:
    visible = None
    if causal:
        visible = torch.ones(len(query), len(key), dtype=torch.bool).tril(len(key) - len(query))
    query, key, value = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))
    output = scaled_dot_product_attention(query, key, value, visible, scale=scale, enable_gqa=True)
    return output[0].transpose(0, 1)


def npu_mm_reduce_scatter_base(
    x1: Tensor, x2: Tensor, hcom: str, world_size: int, *, bias: None = None, **options: Any
) -> Tensor:
    from vllm.distributed import get_tp_group

    return get_tp_group().reduce_scatter(x1 @ x2, 0)


def _attention_into(
    *, out: Sequence[Tensor], workspace: Tensor, pre_tokens: int, next_tokens: int, **arguments: Any
) -> None:
    out[0].copy_(npu_fused_infer_attention_score(**arguments)[0].view_as(out[0]))


def _npu_fused_infer_attention_score_get_max_workspace(**arguments: Any) -> Tensor:
    return torch.empty(0)


EXPORTS = {name: op for name, op in globals().items() if name.lstrip("_").startswith("npu_")}
# These read their tensors on the host. The others are plain torch, which Dynamo can trace.
for _name in (
    "_npu_reshape_and_cache",
    "npu_scatter_pa_kv_cache",
    "npu_fused_infer_attention_score",
):
    EXPORTS[_name] = graphs.kernel(EXPORTS[_name])
EXPORTS["npu_fused_infer_attention_score"].out = graphs.kernel(_attention_into)
