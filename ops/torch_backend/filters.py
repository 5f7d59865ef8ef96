"""Min-p, top-k and top-p, each reduced to a cut: a row keeps the logits at or above it.

A cut keeps ties whole. It is found on the row's levels: logit values in descending order, each
with the number of tokens that it stands for. Three ways to list the levels suit different rows.
"""

from functools import cache

import torch
from torch import Tensor

from ascend_spec.ops.interface import FLOAT32_MAX
from ascend_spec.ops.torch_backend.rows import RowParams, weights
from ascend_spec.ops.torch_backend.tiles import per_tile, read_tiles

_PATTERNS = 1 << 16
_HISTOGRAM_FROM_VOCAB = 1 << 13


def min_p_cut(peak: Tensor, params: RowParams) -> Tensor:
    if params.min_p is None:
        return torch.full_like(peak, -torch.inf)
    return peak.clamp(max=FLOAT32_MAX) + params.temperature * params.min_p.log()


def cut_and_total(
    logits: Tensor, tile_peaks: Tensor, peak: Tensor, params: RowParams
) -> tuple[Tensor, Tensor]:
    """Each row's cut under all filters, and the weight of what it keeps, as [rows, 1]."""
    vocab = logits.shape[1]
    max_top_k = params.hints.max_top_k
    if params.top_k is not None and max_top_k and 4 * max_top_k <= tile_peaks.shape[1]:
        values, counts = _levels_from_best_tiles(logits, tile_peaks, params.top_k, max_top_k)
    elif logits.element_size() == 2 and vocab >= _HISTOGRAM_FROM_VOCAB:
        values, counts = _levels_from_histogram(logits)
    else:
        values = logits.float().sort(dim=1, descending=True).values
        counts = torch.ones_like(values)

    cut = min_p_cut(peak, params)
    if params.top_k is not None:
        kth = _level_reaching(values, counts, params.top_k.clamp(max=vocab).float())
        cut = torch.where(params.top_k > 0, torch.maximum(cut, kth), cut)
    mass = weights(values, peak, params.temperature, cut).mul_(counts)
    if params.top_p is not None:
        last = _level_reaching(values, mass, params.top_p * mass.sum(1, keepdim=True))
        cut = torch.where(params.top_p < 1, torch.maximum(cut, last), cut)
        mass.mul_(torch.ge(values, cut, out=counts))
    return cut, mass.sum(1, keepdim=True)


def _level_reaching(values: Tensor, amounts: Tensor, goal: Tensor) -> Tensor:
    """The first value at which the running sum of `amounts` reaches `goal`."""
    level = torch.searchsorted(amounts.cumsum(1), goal)
    return values.gather(1, level.clamp_(max=values.shape[1] - 1))


def _levels_from_best_tiles(
    logits: Tensor, tile_peaks: Tensor, top_k: Tensor, max_top_k: int
) -> tuple[Tensor, Tensor]:
    """The k largest logits lie in the k tiles with the largest peaks."""
    best_tiles = tile_peaks.topk(max_top_k, dim=1, sorted=False).indices
    values = read_tiles(logits, best_tiles, -torch.inf).topk(max_top_k, dim=1).values
    last = (top_k.long() - 1).clamp_(0, max_top_k - 1)
    # Tokens tied with the k-th may lie in any tile. A tile's count is exact in 16 bits.
    kept = torch.ge(logits, values.gather(1, last), out=torch.empty_like(logits))
    num_kept = per_tile(torch.sum, kept).float().sum(1, keepdim=True)
    counts = (torch.arange(max_top_k, device=logits.device) < last).float()
    return values.float(), counts.scatter_(1, last, num_kept - last)


def _levels_from_histogram(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Count each 16-bit pattern. Whole counts add up alike in any order, so ranks agree."""
    rows = logits.shape[0]
    bins = _descending_rank(logits.view(torch.int16)).long().add_(_PATTERNS // 2)
    counts = torch.zeros(rows, _PATTERNS, dtype=torch.float32, device=logits.device)
    counts.scatter_add_(1, bins, counts.new_ones(()).expand(bins.shape))
    return _values_by_rank(logits.dtype, logits.device).expand(rows, -1), counts


def _descending_rank(bits: Tensor) -> Tensor:
    """int16 patterns of floats -> integers that fall as the float rises."""
    return (bits >> 15).bitwise_and_(0x7FFF).bitwise_xor_(bits).bitwise_not_()


@cache
def _values_by_rank(dtype: torch.dtype, device: torch.device) -> Tensor:
    bits = torch.arange(-_PATTERNS // 2, _PATTERNS // 2, device="cpu").to(torch.int16)
    values = bits[_descending_rank(bits).argsort()].view(dtype).float()
    # A row with NaN fails anyway; the NaN bins must not spoil the sums of the others.
    return values.masked_fill_(values.isnan(), -torch.inf).to(device)
