"""Emulates LoRA, with an adapter for each token or each run of tokens. Adapter -1 is none."""

from torch import Tensor

from ascend_spec.emulator.operators.registry import CUSTOM, stands_for


def _project(x: Tensor, weights: Tensor, adapters: Tensor) -> Tensor:
    """Applies each token's adapter matrix. `weights` is [adapters, 1, outputs, inputs]."""
    matrices = weights.flatten(0, -3)[adapters.clamp(min=0)].float()
    product = (matrices @ x[: len(adapters), :, None].float())[..., 0]
    return product.where(adapters[:, None] >= 0, 0)


@stands_for(CUSTOM)
def bgmv_shrink(x: Tensor, weights: Tensor, adapters: Tensor, y: Tensor, scale: float) -> None:
    y[: len(adapters)] += scale * _project(x, weights, adapters[: len(x)])


@stands_for(CUSTOM)
def bgmv_expand(
    x: Tensor, weights: Tensor, adapters: Tensor, y: Tensor, offset: int, size: int
) -> Tensor:
    y[: len(adapters), offset : offset + size] += _project(x, weights, adapters[: len(x)])
    return y


@stands_for(CUSTOM, reads_values=True)
def sgmv_shrink(
    x: Tensor, weights: Tensor, adapters: Tensor, lengths: Tensor, y: Tensor, scale: float
) -> None:
    bgmv_shrink(x, weights, adapters.repeat_interleave(lengths), y, scale)


@stands_for(CUSTOM, reads_values=True)
def sgmv_expand(
    x: Tensor, weights: Tensor, adapters: Tensor, lengths: Tensor, y: Tensor, offset: int, size: int
) -> Tensor:
    return bgmv_expand(x, weights, adapters.repeat_interleave(lengths), y, offset, size)
