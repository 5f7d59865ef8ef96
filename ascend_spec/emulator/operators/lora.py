"""Emulates LoRA, with an adapter for each token or each run of tokens.

Shrinking overwrites a token's row and expanding adds to it. Both skip a token of adapter -1.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ascend_spec.emulator.operators.registry import CUSTOM, stands_for


def _project(x: Tensor, weights: Tensor, adapters: Tensor, y: Tensor) -> Tensor:
    """Applies each token's adapter matrix. `weights` is [adapters, 1, outputs, inputs]."""
    if not len(x) == len(y) == len(adapters):
        raise ValueError(f"LoRA: {len(x)} tokens, {len(y)} outputs, {len(adapters)} adapters")
    matrices = weights.flatten(0, -3)[adapters.clamp(min=0)].float()
    return (matrices @ x[..., None].float())[..., 0]


def _by_token(adapters: Tensor, lengths: Tensor, tokens: int) -> Tensor:
    """Returns each token's adapter. The runs may end before the tokens do, or after."""
    runs = (torch.arange(tokens)[:, None] >= lengths.cumsum(0)).sum(1)
    return pad(adapters[: len(lengths)], (0, 1), value=-1)[runs]


@stands_for(CUSTOM)
def bgmv_shrink(x: Tensor, weights: Tensor, adapters: Tensor, y: Tensor, scale: float) -> None:
    y.copy_((scale * _project(x, weights, adapters, y)).where(adapters[:, None] >= 0, y))


@stands_for(CUSTOM)
def bgmv_expand(
    x: Tensor, weights: Tensor, adapters: Tensor, y: Tensor, offset: int, size: int
) -> Tensor:
    change = _project(x, weights, adapters, y).where(adapters[:, None] >= 0, 0)
    y.narrow(1, offset, size).add_(change)
    return y


@stands_for(CUSTOM)
def sgmv_shrink(
    x: Tensor, weights: Tensor, adapters: Tensor, lengths: Tensor, y: Tensor, scale: float
) -> None:
    bgmv_shrink(x, weights, _by_token(adapters, lengths, len(x)), y, scale)


@stands_for(CUSTOM)
def sgmv_expand(
    x: Tensor, weights: Tensor, adapters: Tensor, lengths: Tensor, y: Tensor, offset: int, size: int
) -> Tensor:
    return bgmv_expand(x, weights, _by_token(adapters, lengths, len(x)), y, offset, size)
