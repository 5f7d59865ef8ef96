"""Makes every random number, as a pure function of (seed, position, stream, draft step, index).

Seeded output depends on each constant here, so a change is a break in compatibility.
All arithmetic wraps in int32, which the NPU's vector unit has; int64 runs on its scalar unit.
"""

from enum import IntEnum
from functools import cache

import torch
from torch import Tensor

TILE = 128
"""A draw picks a tile of this many consecutive token ids, then a token in that tile."""

# A counter packs the stream, the draft step and the index into 32 bits.
STREAM_SHIFT = 28
STEP_SHIFT = 20
MAX_DRAFTS = 255
MAX_VOCAB = 1 << 20


class Stream(IntEnum):
    """Separates the uses of one key, so that they get independent random numbers.

    A draw takes indices 0..127 of its stream for tokens, and those from 128 on for tiles.
    """

    DRAFT = 0
    ACCEPT = 1
    RECOVER = 2
    COUPLED = 3


def as_int32(word: int) -> int:
    return (word + 2**31) % 2**32 - 2**31


MULTIPLIERS = (as_int32(0x85EBCA6B), as_int32(0xC2B2AE35))

# Hexadecimal digits of pi: a pair for each of seed low, seed high, position low, position high.
SALTS = tuple(
    (as_int32(first), as_int32(second))
    for first, second in (
        (0x243F6A88, 0x85A308D3),
        (0x13198A2E, 0x03707344),
        (0xA4093822, 0x299F31D0),
        (0x082EFA98, 0xEC4E6C89),
    )
)
BELOW_ONE = 1 - 2**-24


def keys(seeds: Tensor, positions: Tensor) -> Tensor:
    """Hashes [N] int64 seeds and positions into [N, 2] int32 keys.

    Each half is hashed apart, so that `seed + 1` is unrelated to `position + 1`.
    """
    halves = torch.stack([seeds, positions], dim=1).view(torch.int32)
    hashed = _mix(halves[:, :, None] + _salts(seeds.device))
    # Spelled out because a reduction need not wrap on overflow.
    pairs = hashed[:, :2] + hashed[:, 2:]
    return pairs[:, 0] + pairs[:, 1]


def uniforms(key: Tensor, stream: Stream, count: int, step: int | Tensor = 0) -> Tensor:
    """Returns [N, count] fp32 uniforms in (0, 1) for [N, 2] keys. Those near 0 keep all 32 bits."""
    first = stream << STREAM_SHIFT
    if not isinstance(step, Tensor):
        first += step << STEP_SHIFT
    counters = torch.arange(first, first + count, dtype=torch.int32, device=key.device)
    if isinstance(step, Tensor):
        counters = torch.add(counters, step.int().reshape(-1, 1), alpha=1 << STEP_SHIFT)
    return _uniforms_at(key, counters)


def make_exp_noise(key: Tensor, stream: Stream, vocab: int, step: int | Tensor = 0) -> Tensor:
    """Returns the Exp(1) noise for one draw per key, as [N, TILE + tiles], positive and finite.

    argmax(mass / noise) is the Gumbel-max trick without its logarithms. A vocabulary of one tile
    needs no draw among tiles, and gets [N, vocab].
    """
    return _exp_noise_of(uniforms(key, stream, _noise_length(vocab), step))


def for_rejection(key: Tensor, count: int, vocab: int) -> tuple[Tensor, Tensor]:
    """Returns `count` uniforms of `ACCEPT` and the noise of `RECOVER`.

    One hash makes both, which halves the launches.
    """
    both = _uniforms_at(key, _rejection_counters(vocab, key.device)[: _noise_length(vocab) + count])
    return both[:, -count:], _exp_noise_of(both[:, :-count])


def _noise_length(vocab: int) -> int:
    return vocab if vocab <= TILE else TILE + -(-vocab // TILE)


def _exp_noise_of(uniform: Tensor) -> Tensor:
    return uniform.neg().log1p_().neg_()


def _uniforms_at(key: Tensor, counters: Tensor) -> Tensor:
    bits = _mix(_mix(counters ^ key[:, :1]) + key[:, 1:])
    return bits.float().remainder_(2.0**32).add_(0.5).mul_(2.0**-32).clamp_(max=BELOW_ONE)


@cache
def _rejection_counters(vocab: int, device: torch.device) -> Tensor:
    counts = {Stream.RECOVER: _noise_length(vocab), Stream.ACCEPT: MAX_DRAFTS + 1}
    counters = [stream << STREAM_SHIFT | i for stream in counts for i in range(counts[stream])]
    return torch.tensor(counters, dtype=torch.int32, device=device)


def _mix(word: Tensor) -> Tensor:
    """Applies MurmurHash3's finaliser. The masks make the signed shifts logical."""
    long_shift, short_shift = _shifts(word.device)
    word = (word ^ ((word >> long_shift) & 0xFFFF)) * MULTIPLIERS[0]
    word = (word ^ ((word >> short_shift) & 0x7FFFF)) * MULTIPLIERS[1]
    return word ^ ((word >> long_shift) & 0xFFFF)


@cache
def _shifts(device: torch.device) -> tuple[Tensor, ...]:
    """Returns the hash's shifts as tensors on the device.

    torch_npu would upload a Python int at each shift, from memory that a graph outlives.
    """
    return torch.tensor([[16], [13]], dtype=torch.int32, device=device).unbind()


@cache
def _salts(device: torch.device) -> Tensor:
    return torch.tensor(SALTS, dtype=torch.int32, device=device)
