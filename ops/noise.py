"""Makes every random number, as a pure function of (seed, position, stream, draft step, index).

Seeded output depends on each constant here, so a change is a break in compatibility.
All arithmetic wraps in int32, which the NPU's vector unit has; int64 runs on its scalar unit.
"""

from collections.abc import Callable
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

Steps = int | range | Tensor  # Several broadcast against the keys, as their last axis but one.


class Stream(IntEnum):
    """Separates the uses of one key, so that they get independent random numbers.

    A draw takes indices 0..127 of its stream for tokens, and those from 128 on for tiles.
    """

    DRAFT = 0
    ACCEPT = 1
    RECOVER = 2
    COUPLED = 3


# The stream stands above the step in a counter, so this step of `DRAFT` is step 0 of `COUPLED`.
COUPLED_STEP = (Stream.COUPLED - Stream.DRAFT) << (STREAM_SHIFT - STEP_SHIFT)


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
_MOST_WORDS = TILE + MAX_VOCAB // TILE + MAX_DRAFTS + 1  # For one key.


def keys(seeds: Tensor, positions: Tensor) -> Tensor:
    """Hashes N int64 seeds and positions into [N, 2] int32 keys.

    Each half is hashed apart, so that `seed + 1` is unrelated to `position + 1`.
    """
    halves = torch.stack([seeds.reshape(positions.shape), positions], dim=-1).view(torch.int32)
    hashed = _mix(torch.add, halves.view(-1, 4, 1), _salts(seeds.device))
    # Spelled out because a reduction need not wrap on overflow.
    pairs = hashed[:, :2] + hashed[:, 2:]
    return pairs[:, 0] + pairs[:, 1]


def uniforms(key: Tensor, stream: Stream, count: int, step: Steps = 0) -> Tensor:
    """Returns [..., count] uniforms in (0, 1) for [..., 2] keys. Those near 0 keep all 32 bits."""
    # CANN adds with an `alpha` in fp32, and does not vouch for an `arange` this far up.
    counters = _counters(key.device)[stream, :count]
    if isinstance(step, range):
        counters = _counters_by_step(stream, count, step, key.device)
    elif isinstance(step, Tensor):
        steps = torch.empty_like(step, dtype=torch.int32)
        counters = counters + torch.mul(step, 1 << STEP_SHIFT, out=steps)[..., None]
    elif step:
        counters = counters + (step << STEP_SHIFT)  # Even fp32 holds this number exactly.
    return _uniforms_at(key, counters)


def make_exp_noise(key: Tensor, stream: Stream, vocab: int, step: Steps = 0) -> Tensor:
    """Returns the Exp(1) noise for one draw per key, as [..., TILE + tiles], positive and finite.

    argmax(mass / noise) is the Gumbel-max trick without its logarithms. A vocabulary of one tile
    needs no draw among tiles, and gets [..., vocab].
    """
    return _exp_noise_of(uniforms(key, stream, _noise_length(vocab), step))


def for_rejection(
    key: Tensor, count: int, vocab: int, coupled: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Returns `count` uniforms of `ACCEPT`, and the noise of `RECOVER` or, where 1, of `COUPLED`.

    One hash makes both, which halves the launches.
    """
    counters = _rejection_counters(vocab, key.device)[0 if coupled is None else coupled]
    both = _uniforms_at(key, counters[..., : _noise_length(vocab) + count])
    return both[:, -count:], _exp_noise_of(both[:, :-count])


def _noise_length(vocab: int) -> int:
    return vocab if vocab <= TILE else TILE + -(-vocab // TILE)


def _exp_noise_of(uniform: Tensor) -> Tensor:
    return uniform.neg().log1p_().neg_()


def _uniforms_at(key: Tensor, counters: Tensor) -> Tensor:
    bits = _mix(torch.add, _mix(torch.bitwise_xor, counters, key[..., :1]), key[..., 1:])
    return (bits * _per_word(key.device)).remainder_(1).add_(2.0**-33).clamp_(max=BELOW_ONE)


@cache
def _counters(device: torch.device) -> Tensor:
    """Returns each stream's counters at step 0."""
    rows = [
        range(stream << STREAM_SHIFT, (stream << STREAM_SHIFT) + _MOST_WORDS) for stream in Stream
    ]
    return torch.tensor(rows, dtype=torch.int32, device=device)


@cache
def _counters_by_step(stream: Stream, count: int, steps: range, device: torch.device) -> Tensor:
    firsts = (stream << STREAM_SHIFT | step << STEP_SHIFT for step in steps)
    rows = [range(first, first + count) for first in firsts]
    return torch.tensor(rows, dtype=torch.int32, device=device)


@cache
def _rejection_counters(vocab: int, device: torch.device) -> Tensor:
    def counters(stream: Stream, count: int) -> list[int]:
        return [stream << STREAM_SHIFT | index for index in range(count)]

    accept, length = counters(Stream.ACCEPT, MAX_DRAFTS + 1), _noise_length(vocab)
    rows = [counters(stream, length) + accept for stream in (Stream.RECOVER, Stream.COUPLED)]
    return torch.tensor(rows, dtype=torch.int32, device=device)


def _mix(combine: Callable[..., Tensor], left: Tensor, right: Tensor) -> Tensor:
    """Applies MurmurHash3's finaliser to `combine(left, right)`.

    It uses no `>>`, which most NPUs run on their slow AI CPU.
    """
    shape = torch.broadcast_shapes(left.shape, right.shape)
    memory = left.new_empty(shape.numel() + 1)
    word = combine(left, right, out=memory[:-1].view(shape))
    # Read two bytes further on, each word has its high half in the place of its low one.
    later = memory.view(torch.int16)[1:-1].view(*shape[:-1], 2 * shape[-1])
    low_halves = _low_halves(word.device)[: later.shape[-1]]

    def fold_halves() -> Tensor:  # word ^= word >> 16
        return word.bitwise_xor_((later & low_halves).flatten().view(torch.int32).view(shape))

    fold_halves().mul_(MULTIPLIERS[0])
    # word ^= word >> 13. With no remainder, the division is exact even on a device that uses fp32.
    high_bits, divisor, low_bits = _for_a_shift(word.device)
    word.bitwise_xor_((word & high_bits).floor_divide_(divisor).bitwise_and_(low_bits))
    word.mul_(MULTIPLIERS[1])
    return fold_halves()


@cache
def _low_halves(device: torch.device) -> Tensor:
    return torch.tensor([-1, 0] * _MOST_WORDS, dtype=torch.int16, device=device)


@cache
def _for_a_shift(device: torch.device) -> tuple[Tensor, ...]:
    """Returns int32 tensors. With Python ints CANN would work in int64: on a 310P, its AI CPU."""
    return torch.tensor([-(1 << 13), 1 << 13, 0x7FFFF], dtype=torch.int32, device=device).split(1)


@cache
def _per_word(device: torch.device) -> Tensor:
    """Returns 2^-32 as a tensor, so that a product is fp32 whatever torch's default dtype."""
    return torch.tensor([2.0**-32], dtype=torch.float32, device=device)


@cache
def _salts(device: torch.device) -> Tensor:
    return torch.tensor(SALTS, dtype=torch.int32, device=device)
