"""Every kernel compiles for the NPU, with room to spare in its buffer and with no scalar loop."""

import pytest
import torch
import triton
import triton.language as tl

from ascend_spec.ops.noise import TILE
from tests.ops.compiled_ir.compiler import (
    A2,
    A5,
    CompileError,
    buffer_bytes,
    final_ir,
    scalar_loops,
)
from tests.ops.compiled_ir.variants import EACH_SERVER, binaries_of, compiled_by

# A core has 192 KiB. The rest is for the hosts' compilers, which are newer than this one.
MOST_BYTES = 160 << 10


@pytest.mark.parametrize("chip", [A2, pytest.param(A5, marks=pytest.mark.extended)], ids=str)
@pytest.mark.parametrize("server", EACH_SERVER)
def test_every_kernel_fits(server, chip):
    binaries = compiled_by(server)
    assert len({binary.name for binary in binaries}) == 15
    for binary in binaries:
        text = final_ir(binary.src, chip)
        print(f"{binary.name}: {buffer_bytes(text) >> 10} KiB")
        assert 0 < buffer_bytes(text) < MOST_BYTES, binary.name
        assert not scalar_loops(text, TILE), binary.name


def test_the_kernel_that_reads_edits_compiles_for_a5():
    """Its choice of one lane once crashed that compiler."""
    (edited,) = (each for each in compiled_by("bf16") if each.name == "edited_scan_kernel")
    assert buffer_bytes(final_ir(edited.src, A5)) < MOST_BYTES


@triton.jit
def running_sum(logits):
    at = logits + tl.arange(0, 128)
    tl.store(at, tl.cumsum(tl.load(at), 0))


@triton.jit
def too_wide(logits):
    at = logits + tl.arange(0, 65536)
    tl.store(at, tl.load(at) - tl.max(tl.load(at), 0))


def test_a_scalar_loop_and_an_overflow_are_caught():
    def compiled(kernel):
        (binary,) = binaries_of(lambda: kernel[(1,)](torch.empty(1)))
        return final_ir(binary.src)

    assert scalar_loops(compiled(running_sum), TILE) == 1
    with pytest.raises(CompileError, match="overflow"):
        compiled(too_wide)
