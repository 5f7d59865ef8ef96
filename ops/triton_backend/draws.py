"""Makes the noise of `ops/noise.py` on the device, and draws with it by Gumbel-max."""

import triton
import triton.language as tl

from ascend_spec.ops import noise
from ascend_spec.ops.triton_backend.common import TILE, at_most, first_equal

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
def make_exp_noise(
    key0: tl.tensor, key1: tl.tensor, counter: tl.tensor, first: tl.tensor, TILES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the Exp(1) noise for a draw's tiles from `first` on, and for a tile's tokens."""
    exp_noise, of_tokens = tl.zeros((TILES,), tl.float32), tl.zeros((TILE,), tl.float32)
    # A loop, because a second copy of the hash would treble the kernel's compile time.
    for level in range(2):
        u = uniforms(key0, key1, tl.arange(0, TILES) + (counter + level * (TILE + first)))
        # Portable Triton has no log1p, and 1 - u would round away the small values that matter.
        series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5)))))
        exp_noise = tl.where(u < 1 / 16, series, -tl.log(1 - u))
        if level == 0:
            first_tile = tl.where(tl.arange(0, TILES) < TILE, exp_noise, 0.0)
            of_tokens = tl.sum(tl.reshape(first_tile, (TILES // TILE, TILE)), 0)
    return exp_noise, of_tokens


@triton.jit
def gumbel_scores(mass: tl.tensor, exp_noise: tl.tensor) -> tl.tensor:
    return tl.where(mass > 0, mass / exp_noise, -1.0)


@triton.jit
def gumbel_argmax(mass: tl.tensor, exp_noise: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Draws an index in proportion to `mass`, as argmax(mass / exp_noise)."""
    scores = gumbel_scores(mass, exp_noise)
    return first_equal(scores, tl.max(scores, 0), WIDTH)
