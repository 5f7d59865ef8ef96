"""Defines speculative sampling for one request, dense and slow. Back ends must give its tokens.

Row i of `p` is the target's distribution after i drafts. Row i of `q` is the one that draft i was
drawn from: one-hot for a draft that was not sampled. Greedy is a one-hot `p`.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ascend_spec.ops.interface import LONG_MATCH, MAX_MATCH, Method
from ascend_spec.ops.noise import TILE, Stream, keys, make_exp_noise, uniforms


def draft(q: Tensor, step: int, seed: int, position: int, method: Method) -> int:
    """Returns the draft for `step`, drawn from `q`."""
    if method == "coupled":  # Use the noise with which the target will draw that position.
        return draw(q, seed, position + step, Stream.COUPLED)
    return draw(q, seed, position, Stream.DRAFT, step)


def verify(
    p: Tensor, q: Tensor, drafts: list[int], seed: int, position: int, method: Method
) -> list[int]:
    """Returns the accepted drafts and one more token, given p [K + 1, V] and q [K, V]."""
    num_drafts = len(drafts)
    if method == "coupled":  # The target draws by itself, until it differs from a draft.
        picks = [draw(row, seed, position + i, Stream.COUPLED) for i, row in enumerate(p)]
        kept = next((i for i in range(num_drafts) if picks[i] != drafts[i]), num_drafts)
        return picks[: kept + 1]

    u = uniforms(_key(seed, position), Stream.ACCEPT, num_drafts)[0]
    ratio = [float(p[i, x] / q[i, x]) if q[i, x] else 0.0 for i, x in enumerate(drafts)]
    q = pad(q, (0, 0, 0, 1))  # No draft follows the last, so the bonus token comes from p.
    w = [1.0] * (num_drafts + 1)
    if method == "standard":  # Keep each draft with probability min(1, p / q).
        kept = next((i for i in range(num_drafts) if u[i] >= ratio[i]), num_drafts)
    else:  # Block: keep the longest prefix that passes, with probability s / (s + 1 - w).
        kept = 0
        for i in range(1, num_drafts + 1):
            w[i] = min(1.0, w[i - 1] * ratio[i - 1])
            s = (w[i] * p[i] - q[i]).clamp(min=0).sum(0)
            kept = i if u[i - 1] * (s + 1 - w[i]) < s else kept
    return [*drafts[:kept], recovered_token(w[kept], p[kept], q[kept], seed, position)]


def recovered_token(w: float, p: Tensor, q: Tensor, seed: int, position: int) -> int:
    """Draws a token from max(w p - q, 0), the mass that accepted drafts do not supply."""
    residual = (w * p - q).clamp(min=0)
    return draw(residual if residual.any() else p, seed, position, Stream.RECOVER)


def draw(mass: Tensor, seed: int, position: int, stream: Stream, step: int = 0) -> int:
    """Draws a token in proportion to `mass` by Gumbel-max: first a tile, then a token in it."""
    exp_noise = make_exp_noise(_key(seed, position), stream, len(mass), step)[0]
    tiles = mass.split(TILE)
    masses = torch.stack([tile.sum(0) for tile in tiles])
    winner = int((masses / exp_noise[TILE:]).argmax()) if len(tiles) > 1 else 0
    return winner * TILE + int((tiles[winner] / exp_noise[: len(tiles[winner])]).argmax())


def look_up(
    context: list[int], drafts: list[int], count: int, window: int, may_replace: bool = False
) -> list[int]:
    """Returns the drafter's drafts and `count` more, or as many from a long match in their place.

    A looked-up draft depends on no later draft, and has a one-hot q.
    """
    if may_replace and longest_match(context, window)[0] >= LONG_MATCH:
        drafts, count = [], len(drafts) + count
    tokens = context + drafts
    copied = tokens[longest_match(tokens, window)[1] :]  # A copy that reaches the end repeats.
    return drafts + [max(copied[i % len(copied)], 0) for i in range(count)]


def longest_match(tokens: list[int], window: int) -> tuple[int, int]:
    """Returns the length and the end of the newest longest run that equals the last tokens."""

    def length(end: int) -> int:
        limit = min(end, MAX_MATCH)
        return next((n for n in range(limit) if not 0 <= tokens[end - 1 - n] == tokens[~n]), limit)

    return max((length(end), end) for end in range(max(len(tokens) - window, 0), len(tokens)))


def _key(seed: int, position: int) -> Tensor:
    return keys(torch.tensor([seed]), torch.tensor([position]))
