import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ascend_spec.emulator.strictness import as_on_the_device
from ascend_spec.ops.torch_backend import tiles
from ascend_spec.step.kv_wipe import wipe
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
