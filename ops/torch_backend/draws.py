"""Draws tokens by Gumbel-max on two levels: a tile by its mass, then a token in that tile."""

import torch
from torch import Tensor

from ascend_spec.ops.noise import TILE
from ascend_spec.ops.torch_backend import tiles
from ascend_spec.ops.torch_backend.scan import Scan


def draw(found: Scan, exp_noise: Tensor) -> Tensor:
    """Draws a token from each row's filtered distribution, and returns them as [rows]."""
    tile = winning_tile(found.masses_of(None), exp_noise)
    weights = found.softmax.weights(tiles.read_tiles(found.logits, tile, -torch.inf))
    return winning_token(weights, tile, exp_noise)


def draw_from(mass: Tensor, exp_noise: Tensor) -> Tensor:
    """Draws a token in proportion to each row of `mass` [rows, V], and returns them as [rows]."""
    tile = winning_tile(tiles.per_tile(torch.sum, mass), exp_noise)
    return winning_token(tiles.read_tiles(mass, tile, 0.0), tile, exp_noise)


def winning_tile(masses: Tensor, exp_noise: Tensor) -> Tensor:
    """Returns the tile with the largest mass over noise in each row, as [rows, 1]."""
    scores = masses if masses.shape[1] == 1 else masses / exp_noise[:, TILE:]
    return scores.argmax(1, keepdim=True)


def winning_token(weights: Tensor, tile: Tensor, exp_noise: Tensor) -> Tensor:
    """Returns the id of the token with the largest weight over noise in each row's `tile`."""
    return (weights / exp_noise[:, :TILE]).argmax(1).add_(tile[:, 0], alpha=TILE)
