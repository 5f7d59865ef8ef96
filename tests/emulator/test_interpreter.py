"""The emulator's short cuts in Triton's interpreter change no result."""

import pytest
import torch
import triton
import triton.language as tl

from ascend_spec import emulator

pytestmark = pytest.mark.skipif(not emulator.is_active(), reason="concerns the emulator")


@triton.jit
def arithmetic(words, reals, out):
    lanes = tl.arange(0, 4)
    word, real = tl.load(words + lanes), tl.load(reals + 3 + -1 * lanes)
    tl.store(out + lanes, (word * 1000003 + 2147483647) ^ word)
    tl.store(out + 4 + lanes, word.to(tl.int64) * word)
    tl.store(out + 8 + lanes, ((word < 0.5) & (real != real) | (real / 3.0 > word)).to(tl.int64))


def test_a_second_launch_with_other_values_is_right_too():
    for words in ([1, 2, 3, 4], [0, -7, 2**31 - 1, -(2**31)]):
        word, out = torch.tensor(words, dtype=torch.int32), torch.zeros(3, 4, dtype=torch.int64)
        real = torch.tensor([torch.nan, 1.5, 30.0, -1.0])
        arithmetic[(1,)](word, real.flip(0), out)
        flags = (word < 0.5) & real.isnan() | (real / 3 > word)
        expected = (word * 1000003 + 2147483647) ^ word, word.long() * word, flags
        assert out.tolist() == [row.long().tolist() for row in expected]
