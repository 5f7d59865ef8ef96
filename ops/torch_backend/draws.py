"""The two-level race: tiles by their mass, then the tokens in the winning tile."""

from collections.abc import Callable

import torch
from torch import Tensor

from ascend_spec.ops.noise import TILE
from ascend_spec.ops.torch_backend import tiles
from ascend_spec.ops.torch_backend.rows import weights
from ascend_spec.ops.torch_backend.scan import Scan


def draw(
    logits: Tensor,
    found: Scan,
    rows: Tensor | None,  # [N]; None for every row
    temperature: Tensor,  # [N, 1]
    clocks: Tensor,
    left_out: Tensor | None = None,  # [N, 1]: a token not to draw, or any id that is none
) -> Tensor:
    """A token from each row's filtered distribution; -1 where nothing is left to draw."""
    vocab = logits.shape[1]
    masses = found.masses_of(logits, rows, temperature)
    rows = torch.arange(len(logits), device=logits.device) if rows is None else rows
    peak, cut, _ = found.summary[rows].split(1, dim=1)

    def weigh_tile(tile: Tensor) -> Tensor:
        token_ids = tiles.token_ids(tile, vocab)
        values = logits[rows[:, None], token_ids.clamp(max=vocab - 1)]
        barred = token_ids >= vocab
        if left_out is not None:
            barred |= token_ids == left_out
        return weights(values, peak, temperature, cut).masked_fill_(barred, 0)

    if left_out is not None:
        its_tile = left_out.clamp(0, vocab - 1) // TILE
        masses = masses.scatter(1, its_tile, weigh_tile(its_tile).sum(1, keepdim=True))
    return _race(masses, weigh_tile, clocks)


def draw_from(mass: Tensor, clocks: Tensor) -> Tensor:
    """A token per row in proportion to `mass` [rows, V]; -1 where there is none."""
    masses = tiles.per_tile(torch.sum, mass)
    return _race(masses, lambda tile: tiles.read_tiles(mass, tile, 0.0), clocks)


def _race(tile_masses: Tensor, weigh_tile: Callable[[Tensor], Tensor], clocks: Tensor) -> Tensor:
    if tile_masses.shape[1] == 1:
        tile = torch.zeros_like(tile_masses, dtype=torch.int64)
    else:
        tile = _race_winner(tile_masses, clocks[:, TILE:])[:, None]
    lane = _race_winner(weigh_tile(tile), clocks[:, :TILE])
    return torch.where(tile_masses.amax(1) > 0, tile[:, 0] * TILE + lane, -1)


def _race_winner(mass: Tensor, clocks: Tensor) -> Tensor:
    # The mask keeps an entry without mass from tying with one whose score underflowed.
    return torch.where(mass > 0, mass / clocks, -1.0).argmax(1)
