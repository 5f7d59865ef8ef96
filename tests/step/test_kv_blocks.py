import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ascend_spec.emulator.strictness import as_on_the_device
from ascend_spec.ops.torch_backend import tiles
from ascend_spec.step.kv_blocks import copy_blocks, wipe
from ascend_spec.tools.bench.counting import count_work


def test_each_layout_loses_its_blocks_alone_in_few_launches():
    blocks, wiped = 600, [*range(5, 400), 500]
    plain, pieces, stacked = torch.ones(blocks, 4), torch.ones(3 * blocks, 2), torch.ones(2, blocks)
    shared, other = torch.ones(blocks, 8, dtype=torch.bfloat16), torch.ones(7, 3)
    counts = torch.ones(blocks, 2, dtype=torch.int64)
    caches = [plain, plain, pieces, stacked, shared[:, :5], other, None, counts]
    with as_on_the_device():
        assert count_work(lambda: wipe(caches, wiped, blocks, plain.device)).launches <= 12
    kept = torch.ones(blocks).index_fill(0, torch.tensor(wiped), 0)
    for by_block in (plain, pieces.view(blocks, -1), stacked.T, shared[:, :5], counts):
        assert (by_block == kept[:, None]).all()
    assert shared[:, 5:].all()
    assert other.all()


def test_no_launch_writes_more_than_a_chunk(monkeypatch):
    monkeypatch.setattr(tiles, "CHUNK_ELEMENTS", 64)
    plain, strided, sizes = torch.ones(50, 4), torch.ones(50, 8)[:, :4], []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func._schema.is_mutable:
                written = args[0][args[1][0]] if args[1:] else args[0]
                sizes.append(written.nbytes)
            return func(*args, **(kwargs or {}))

    with Sizes():
        wipe([plain, strided], range(50), 50, plain.device)
    assert max(sizes) == 64
    assert not plain.any()
    assert not strided.any()


def states_in(pages):
    """Returns a convolution's and a recurrent state, which share each page with some padding."""
    return pages[:, 3:43].unflatten(1, (5, 8)), pages[:, 43:67].unflatten(1, (2, 3, 4))


@pytest.mark.parametrize("page", [67, 72])
@pytest.mark.parametrize("chunk", [1, 1 << 24])
def test_states_in_shared_pages_move_and_nothing_else_does(monkeypatch, page, chunk):
    monkeypatch.setattr(tiles, "CHUNK_ELEMENTS", chunk)
    pages = torch.arange(9.0 * page).view(9, page)
    expected, firsts, shifts = pages.clone(), np.array([6, 1]), np.array([2, 1])
    inputs, recurrent = states_in(expected)
    for first, shift in zip(firsts, shifts, strict=True):
        inputs[first, :3] = inputs[first, shift : shift + 3].clone()
        recurrent[first] = recurrent[first + shift]

    inputs, recurrent = states_in(pages)
    with as_on_the_device("310P"):
        copy_blocks([inputs], firsts, firsts, shifts, spare_rows=2)
        copy_blocks([recurrent], firsts + shifts, firsts)
    assert torch.equal(pages, expected)


def test_a_layer_takes_two_launches_for_any_number_of_requests():
    layers, firsts = [states_in(torch.zeros(99, 72))[1] for _ in range(5)], np.arange(0, 98, 2)
    assert count_work(lambda: copy_blocks(layers, firsts + 1, firsts)).launches == 2 * len(layers)
