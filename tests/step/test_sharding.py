"""Ranks that each verify a share of the batch give the tokens of one that verifies it all."""

import random
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch.utils._python_dispatch import _disable_current_modes

from ascend_spec.ops.interface import Fault
from ascend_spec.ops.torch_backend import TorchBackend
from ascend_spec.step.drafts import DraftSampler
from ascend_spec.step.inputs import GrammarMask, StepInputs
from ascend_spec.step.layout import RowLayout
from ascend_spec.step.requests import Request, RequestBatch
from ascend_spec.step.sharding import Shard
from ascend_spec.step.verifier import Verifier
from ascend_spec.tools.bench.counting import count_work
from tests.support.rows import make_rows
from tests.support.simulation import METHODS

CPU, DEPTH, VOCAB = torch.device("cpu"), 3, 320
KINDS = [
    {},
    {"temperature": 0.0},
    {"top_p": 0.9, "top_k": 30},
    {"frequency_penalty": 2.0, "output_token_ids": range(0, VOCAB, 2)},
    {"logit_bias": {7: 9.0}},
]


def slice_of(logits, group):
    return logits.chunk(group.size(), dim=1)[group.rank()]


def same_tokens(group, num_reqs, method):
    draw, words = random.Random(num_reqs), np.random.default_rng(num_reqs)
    requests = [Request(id=str(i), seed=i, **draw.choice(KINDS)) for i in range(num_reqs)]
    batch, shape = RequestBatch(requests, method, VOCAB, CPU), (num_reqs, DEPTH, VOCAB)
    whole, sharded = (
        Verifier(TorchBackend(), DraftSampler(TorchBackend(), method, shape, torch.float32, CPU))
        for _ in range(2)
    )
    positions, faults = torch.arange(num_reqs), set()
    for verifier in (whole, sharded):
        verifier.draft_sampler.prepare(batch, positions)
    for step in range(4):
        target = make_rows("normal", num_reqs * (DEPTH + 1), VOCAB, step).view(num_reqs, -1, VOCAB)
        draft = target + make_rows("normal", DEPTH + 1, VOCAB, 9) / 4
        drafts, also = (
            torch.stack([v.draft_sampler.sample(draft[:, i], i, False) for i in range(DEPTH)], 1)
            for v in (whole, sharded)
        )
        assert drafts.equal(also)
        counts = [draw.randint(1, DEPTH + 1) if step % 2 else DEPTH + 1 for _ in requests]
        layout = RowLayout(counts, CPU, DEPTH + 1)
        logits = target[torch.arange(DEPTH + 1) < torch.tensor(counts)[:, None]]
        if step == 2:
            logits[-1, 0] = torch.nan
        masked = np.arange(step, layout.num_rows, 3)
        allowed = words.integers(-(2**31), 2**31, (len(masked), VOCAB // 32), np.int32)
        inputs = StepInputs(
            requests=batch,
            layout=layout,
            logits=logits,
            drafts=drafts,
            positions=positions,
            grammar=GrammarMask(masked, allowed) if len(masked) else None,
            logprobs_mode="processed_logits",
            given_tokens={index: 5 for index, count in enumerate(counts) if count == 1},
        )
        shard = Shard(layout, group, CPU)
        found = shard.run(sharded, replace(inputs, logits=shard.exchange(slice_of(logits, group))))
        expected = whole.run(inputs)
        for field in ("token_ids", "num_accepted", "faults"):
            assert getattr(found, field).tolist() == getattr(expected, field).tolist()
        ours = expected.logprob_logits[shard.rows]
        torch.testing.assert_close(found.logprob_logits, ours, equal_nan=True)
        positions = positions + expected.num_accepted + 1
        faults.update(found.faults.tolist())
    assert faults == {Fault.NONE, Fault.NAN}


def cost(step, ranks):
    """Returns the bytes that a rank receives from the others, and those that it loads."""
    received = []

    def counted(name):
        collective = getattr(dist, name)

        def call(output, *args):
            received.append(output.nbytes * (ranks - 1) // ranks)
            with _disable_current_modes():
                collective(output, *args)

        return patch.object(dist, name, call)

    with counted("all_to_all_single"), counted("all_gather_into_tensor"):
        loaded = count_work(step).bytes_loaded
    return np.array([sum(received), loaded])


def share_of_the_cost(group, backend, vocab):
    num_reqs, ranks = 64, group.size()
    layout = RowLayout([DEPTH + 1] * num_reqs, CPU)
    logits = make_rows("normal", layout.num_rows, vocab, 0).bfloat16()
    requests = RequestBatch(
        [Request(id="", seed=i) for i in range(num_reqs)], "standard", vocab, CPU
    )
    drafts, ours = (
        logits.argmax(1).view(num_reqs, -1)[:, :DEPTH],
        slice_of(logits, group).contiguous(),
    )
    inputs = StepInputs(
        requests=requests,
        layout=layout,
        logits=ours,
        drafts=drafts,
        positions=torch.arange(num_reqs),
    )

    def gathered():
        slices = ours.new_empty(ranks * len(ours), ours.shape[1])
        dist.all_gather_into_tensor(slices, ours, group)
        rows = slices.view(ranks, len(ours), -1).transpose(0, 1).flatten(1)
        Verifier(backend).run(replace(inputs, logits=rows))

    def sharded():
        shard = Shard(layout, group, CPU)
        shard.run(Verifier(backend), replace(inputs, logits=shard.exchange(ours)))

    return cost(sharded, ranks) / cost(gathered, ranks)


def on_each_rank(rank, store):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=4)
    for members in ([2, 3], [0, 1, 2, 3]):
        group = dist.new_group(members)
        if rank in members:
            for num_reqs, method in zip((1, 3, 4, 9, 9, 9), METHODS * 2, strict=True):
                same_tokens(group, num_reqs, method)
            shares = share_of_the_cost(group, TorchBackend(), 8192) * len(members)
            assert ((shares > 0.9) & (shares <= 1.2)).all(), shares
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.extended
def test_over_gloo_at_two_and_four_ranks(tmp_path):
    mp.spawn(on_each_rank, args=(tmp_path / "store",), nprocs=4)
