import torch

from ascend_spec.bench.counting import count_work
from ascend_spec.step.kv_wipe import wipe


def test_each_layout_loses_its_blocks_alone_in_few_launches():
    blocks, wiped = 600, [*range(5, 400), 500]
    plain, pieces, stacked = torch.ones(blocks, 4), torch.ones(3 * blocks, 2), torch.ones(2, blocks)
    shared, other = torch.ones(blocks, 8, dtype=torch.bfloat16), torch.ones(7, 3)
    caches = [plain, plain, pieces, stacked, shared[:, :5], other, None]
    assert count_work(lambda: wipe(caches, wiped, blocks, plain.device)).launches <= 12
    kept = torch.ones(blocks).index_fill(0, torch.tensor(wiped), 0)
    for by_block in (plain, pieces.view(blocks, -1), stacked.T, shared[:, :5]):
        assert (by_block == kept[:, None]).all()
    assert shared[:, 5:].all()
    assert other.all()
