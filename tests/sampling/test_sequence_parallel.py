import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp

from ascend_spec import gather_outputs_sp_to_tp, split_inputs_tp_to_sp


def test_pads_with_zeros_rather_than_spare_rows():
    buffer = torch.tensor([1, 2, 3, 4, 5, torch.nan, torch.nan])
    shards = [split_inputs_tp_to_sp(buffer[:5], rank, 2) for rank in range(2)]
    assert [shard.tolist() for shard in shards] == [[1, 2, 3], [4, 5, 0]]


@pytest.mark.parametrize("tokens", [0, 1, 4, 5])
def test_slices_are_equal_in_length_and_share_no_memory(tokens):
    x = torch.arange(1, 6 * tokens + 1).view(tokens, 2, 3)
    before = x.clone()
    shards = [split_inputs_tp_to_sp(x, rank, 4) for rank in range(4)]
    assert {shard.shape for shard in shards} == {(-(-tokens // 4), 2, 3)}
    assert torch.cat(shards)[:tokens].equal(x)
    assert not torch.cat(shards)[tokens:].any()
    for shard in shards:
        shard.fill_(-1)
    assert x.equal(before)


def round_trip(rank, store):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=5)
    for size in (1, 2, 3, 4):
        members = list(range(5 - size, 5))  # No group starts at global rank 0.
        group = dist.new_group(members)
        for tokens in range(1, 10) if rank in members else ():
            x = torch.arange(1.0, 2 * tokens + 1).view(tokens, 2)
            shard = split_inputs_tp_to_sp(x, dist.get_rank(group), size)
            assert gather_outputs_sp_to_tp(shard, tokens, group).equal(x)
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.slow
def test_round_trip_over_gloo(tmp_path):
    mp.spawn(round_trip, args=(tmp_path / "store",), nprocs=5)


def test_a_longer_buffer_sets_the_length_of_every_slice():
    x, buffers = torch.arange(1, 6), torch.full((2, 4), -1)
    for rank, buffer in enumerate(buffers):
        assert split_inputs_tp_to_sp(x, rank, 2, out=buffer) is buffer
    assert buffers.tolist() == [[1, 2, 3, 4], [5, 0, 0, 0]]
    with pytest.raises(ValueError, match=r"out must hold \[3\], got \[2\]"):
        split_inputs_tp_to_sp(x, 0, 2, out=x[:2])
