"""The two-level race: tiles by their mass, then the tokens in the winning tile."""

import torch
from torch import Tensor

from ascend_spec.ops.noise import TILE
from ascend_spec.ops.torch_backend import tiles
from ascend_spec.ops.torch_backend.scan import Scan


def draw(found: Scan, exp_noise: Tensor) -> Tensor:
    """[rows]: a token from each row's filtered distribution."""
    tile = winning_tile(found.masses_of(None), exp_noise)
    weights = found.softmax.weights(tiles.read_tiles(found.logits, tile, -torch.inf))
    return winning_token(weights, tile, exp_noise)


def draw_from(mass: Tensor, exp_noise: Tensor) -> Tensor:
    """[rows]: a token in proportion to `mass` [rows, V]."""
    tile = winning_tile(tiles.per_tile(torch.sum, mass), exp_noise)
    return winning_token(tiles.read_tiles(mass, tile, 0.0), tile, exp_noise)


def winning_tile(masses: Tensor, exp_noise: Tensor) -> Tensor:
    """[rows, 1]."""
    scores = masses if masses.shape[1] == 1 else masses / exp_noise[:, TILE:]
    return scores.argmax(1, keepdim=True)


def winning_token(weights: Tensor, tile: Tensor, exp_noise: Tensor) -> Tensor:
    return (weights / exp_noise[:, :TILE]).argmax(1).add_(tile[:, 0], alpha=TILE)
