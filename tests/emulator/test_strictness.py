"""The emulator's strict mode does to the plugin's operators what CANN would, and to no others."""

from contextlib import nullcontext
from types import FunctionType

import pytest
import torch

from ascend_spec.emulator import graphs
from ascend_spec.emulator.strictness import UnfitForTheDevice, as_on_the_cpu, as_on_the_device

BIG = torch.tensor([2**28 + 1], dtype=torch.int32)
ONE = torch.ones_like(BIG)


def in_the_plugin(function, module="ascend_spec.step.example"):
    return FunctionType(function.__code__, globals() | {"__name__": module})


def axpy():
    return torch.add(BIG, ONE, alpha=64)


@pytest.mark.parametrize(
    ("call", "rounded"),
    [
        (axpy, 2**28 + 64),
        (lambda: BIG.clone().add_(ONE, alpha=64), 2**28 + 64),
        (lambda: ONE + (2**28 + 1), 2**28 + 1),
        (lambda: BIG // ONE, 2**28),
        (lambda: BIG % 2, 0),
    ],
)
def test_integers_come_out_as_in_fp32(call, rounded):
    with as_on_the_device():
        assert in_the_plugin(call)().item() == rounded != call().item()


def test_it_nests_and_can_be_suspended():
    divide = in_the_plugin(lambda: BIG // 2)
    with as_on_the_device("310P"):
        with as_on_the_device("910B"):
            divide()
            with as_on_the_cpu():
                assert in_the_plugin(axpy)().item() == 2**28 + 65
        with pytest.raises(UnfitForTheDevice, match=r"310P.*int64"):
            divide()
        in_the_plugin(divide, "ascend_spec.hosts.worker.votes")()
    divide()


def test_a_replay_rounds_as_its_capture_did():
    graph, ours = graphs.NPUGraph(), in_the_plugin(lambda counter: counter.add(ONE, alpha=64))
    counter, hosts_counter = BIG.clone(), BIG.clone()
    with as_on_the_device():
        with graphs.graph(graph):
            results = ours(counter), hosts_counter.add(ONE, alpha=64)
        counter += 128
        graph.replay()
    assert [result.item() for result in results] == [2**28 + 192, 2**28 + 65]


@pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])
@pytest.mark.parametrize(
    ("chip", "call", "problem"),
    [
        ("910B", lambda rows, ids: ids >> 1, "shift.* has no row"),
        ("910B", lambda rows, ids: torch.searchsorted(rows, rows), "searchsorted.* has no row"),
        ("910B", lambda rows, ids: ids[0].item(), "scalar.* has no row"),
        ("910B", lambda rows, ids: ids.cumsum(0), "cumsum.* in torch.int64"),
        ("910B", lambda rows, ids: torch.nn.functional.pad(ids, (0, 1)), "pad.* in torch.int64"),
        ("910B", lambda rows, ids: ids.index_put_((ids,), ids + 0), "put.* in torch.int64"),
        ("910B", lambda rows, ids: rows > -torch.inf, "fp64"),
        ("910B", lambda rows, ids: rows[ids > 0], "syncs"),
        ("910B", lambda rows, ids: rows[ids[:, None], ids], "unlike shapes"),
        ("910B", lambda rows, ids: rows.view(2, 1, -1)[ids, :, ids], "side by side"),
        ("910B", lambda rows, ids: rows[:, 1:][ids], "copies the whole"),
        ("910B", lambda rows, ids: rows[:, :2].index_put_((ids,), rows[0, 2] + 0), "out and back"),
        ("910B", lambda rows, ids: rows[:, :2].index_copy_(0, ids, rows[:, 2:4] + 0), "and back"),
        ("910B", lambda rows, ids: rows[:, :8].view(2, 2, 4)[..., :2].zero_(), "writes this view"),
        ("310P", lambda rows, ids: rows.bfloat16(), "in torch.bfloat16"),
        ("310P", lambda rows, ids: ids.int() & 1, "and.* in torch.int64"),
        ("310P", lambda rows, ids: rows.float()[:, 0] * ids, "casts torch.int64"),
        ("310P", lambda rows, ids: rows.nan_to_num(), "nan_to_num"),
        ("310P", lambda rows, ids: rows.scatter(1, ids[:, None], 1.0), "rows are long"),
        ("310P", lambda rows, ids: rows.new_zeros(2, 16).scatter(1, ids[:, None], 1.0), "fewer"),
        ("310P", lambda rows, ids: rows.gather(1, ids.repeat(2, 501)), "2,000 entries"),
        ("310P", lambda rows, ids: rows.index_put_((ids,), rows + 0), "put.* in torch.float16"),
    ],
)
def test_what_a_device_would_refuse_or_be_slow_at_raises(chip, call, problem, mode):
    with mode(), as_on_the_device(chip):
        rows, ids = torch.zeros(2, 800_001, dtype=torch.float16), torch.arange(2)
        with pytest.raises(UnfitForTheDevice, match=problem):
            in_the_plugin(call)(rows, ids)
