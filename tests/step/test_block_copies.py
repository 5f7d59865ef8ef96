import numpy as np
import pytest
import torch

from ascend_spec.emulator.strictness import as_on_the_device
from ascend_spec.ops.torch_backend import tiles
from ascend_spec.step.block_copies import copy_blocks
from ascend_spec.tools.bench.counting import count_work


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
