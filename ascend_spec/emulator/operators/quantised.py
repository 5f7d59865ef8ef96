"""Emulates 8-bit activations with a scale for each token, against 8-bit or 4-bit weights."""

import torch
from torch import Tensor

from ascend_spec.emulator.operators.dense import clamped_swiglu, npu_rms_norm
from ascend_spec.emulator.operators.registry import CUSTOM, TORCH_NPU, stands_for


def unpacked(weight: Tensor) -> Tensor:
    """Unpacks each int32 into its eight signed 4-bit weights, lowest first."""
    if weight.dtype != torch.int32:
        return weight
    octets = weight.view(torch.int8)
    return torch.stack([octets << 4 >> 4, octets >> 4], dim=-1).flatten(-2)


def as_floats(scale: Tensor) -> Tensor:
    """Returns the scale as fp32. An int64 scale holds the bits of an fp32."""
    return scale.int().view(torch.float32) if scale.dtype == torch.int64 else scale.float()


@stands_for(TORCH_NPU, only={"dst_type": [None, torch.int8]})
def npu_dynamic_quant(input: Tensor) -> tuple[Tensor, Tensor]:
    """Quantises each token to int8 with its own scale. A token with NaN keeps it, in its scale."""
    scale = input.float().abs().amax(-1) / 127
    return (input / scale[..., None]).nan_to_num().round().to(torch.int8), scale


@stands_for(CUSTOM)
def npu_rms_norm_dynamic_quant(
    x: Tensor, gamma: Tensor, *, epsilon: float
) -> tuple[Tensor, Tensor]:
    return npu_dynamic_quant(npu_rms_norm(x, gamma, epsilon)[0])


@stands_for(TORCH_NPU)
def npu_quant_matmul(
    x1: Tensor,
    x2: Tensor,
    scale: Tensor,
    *,
    output_dtype: torch.dtype,
    pertoken_scale: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    product = x1.float() @ x2.float()
    if output_dtype == torch.int32:  # The caller scales it later.
        return product.int()
    product = product * as_floats(scale)
    product = product if pertoken_scale is None else product * pertoken_scale[..., None]
    return (product if bias is None else product + bias).to(output_dtype)


@stands_for(
    CUSTOM,
    only={
        "activate_left": [True],
        "quant_mode": [1],
        "swiglu_mode": [1],
        "glu_alpha": [1],
        "glu_bias": [0],
    },
    ignores="group_index",
)
def npu_dequant_swiglu_quant(
    *, x: Tensor, weight_scale: Tensor, activation_scale: Tensor, clamp_limit: float | None = None
) -> tuple[Tensor, Tensor]:
    """Dequantises, applies SwiGLU and quantises again, for one expert: all rows are one group."""
    scaled = x * activation_scale[:, None] * weight_scale.view(x.shape[1])
    return npu_dynamic_quant(clamped_swiglu(scaled, clamp_limit))
