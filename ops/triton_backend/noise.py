"""Makes the random numbers of `ops/noise.py` on the device."""

import triton
import triton.language as tl

from ascend_spec.ops import noise
from ascend_spec.ops.triton_backend.common import TILE, at_most
from ascend_spec.ops.triton_backend.row_stats import exp_noise, num_tiles

# The first counter of each stream.
DRAFT_STREAM = tl.constexpr(noise.Stream.DRAFT << noise.STREAM_SHIFT)
ACCEPT_STREAM = tl.constexpr(noise.Stream.ACCEPT << noise.STREAM_SHIFT)
RECOVER_STREAM = tl.constexpr(noise.Stream.RECOVER << noise.STREAM_SHIFT)
COUPLED_STREAM = tl.constexpr(noise.Stream.COUPLED << noise.STREAM_SHIFT)
PER_STEP = tl.constexpr(1 << noise.STEP_SHIFT)

_FIRST, _SECOND = map(tl.constexpr, noise.MULTIPLIERS)
(_A0, _A1), (_B0, _B1), (_C0, _C1), (_D0, _D1) = (map(tl.constexpr, pair) for pair in noise.SALTS)
_BELOW_ONE = tl.constexpr(noise.BELOW_ONE)
_WORD = tl.constexpr(2.0**32)
_PER_WORD = tl.constexpr(2.0**-32)
NOISE_CHUNK = tl.constexpr(256)


@triton.jit
def _mix(word: tl.tensor) -> tl.tensor:
    word = (word ^ ((word >> 16) & 0xFFFF)) * _FIRST
    word = (word ^ ((word >> 13) & 0x7FFFF)) * _SECOND
    return word ^ ((word >> 16) & 0xFFFF)


@triton.jit
def make_key(seed: tl.tensor, position: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    a, b = seed.to(tl.int32), (seed >> 32).to(tl.int32)
    c, d = position.to(tl.int32), (position >> 32).to(tl.int32)
    key0 = _mix(a + _A0) + _mix(b + _B0) + _mix(c + _C0) + _mix(d + _D0)
    key1 = _mix(a + _A1) + _mix(b + _B1) + _mix(c + _C1) + _mix(d + _D1)
    return key0, key1


@triton.jit
def uniforms(key0: tl.tensor, key1: tl.tensor, counters: tl.tensor) -> tl.tensor:
    signed = _mix(_mix(counters ^ key0) + key1).to(tl.float32)
    unsigned = tl.where(signed < 0, signed + _WORD, signed)
    return at_most((unsigned + 0.5) * _PER_WORD, _BELOW_ONE)


@triton.jit
def noise_parts(vocab: tl.tensor, num_draws: tl.tensor) -> tl.tensor:
    """Returns how many cores share the noise of one draw."""
    even_share = tl.maximum(tl.num_programs(0) // tl.maximum(num_draws, 1), 1)
    return tl.minimum(even_share, tl.cdiv(num_tiles(vocab) + TILE, NOISE_CHUNK))


@triton.jit
def store_noise(
    stats: tl.tensor,
    vocab: tl.tensor,
    part: tl.tensor,
    parts: tl.tensor,
    seed: tl.tensor,
    position: tl.tensor,
    counter: tl.tensor,  # The draw's first.
) -> None:
    """Stores a part of the Exp(1) noise for a row's draw."""
    key0, key1 = make_key(seed, position)
    first, length, destination = (
        part * NOISE_CHUNK,
        num_tiles(vocab) + TILE,
        exp_noise(stats, vocab),
    )
    while first < length:
        indices = first + tl.arange(0, NOISE_CHUNK)
        u = uniforms(key0, key1, counter + indices)
        # Portable Triton has no log1p, and 1 - u would round away the small values that matter.
        series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5)))))
        values = tl.where(u < 1 / 16, series, -tl.log(1 - u))
        tl.store(destination + indices, values, indices < length)
        first += parts * NOISE_CHUNK
