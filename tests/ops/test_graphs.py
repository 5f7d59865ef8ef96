"""The emulator's graphs have a device's pitfalls, and both back ends keep clear of them."""

import pytest
import torch

from ascend_spec import SamplingBatch, sample_draft
from ascend_spec.emulator import graphs, is_active
from ascend_spec.ops.interface import Hints
from ascend_spec.ops.torch_backend import TorchBackend
from ascend_spec.policy.draft_mode import DraftMode
from ascend_spec.step.drafts import DraftSampler
from tests.support.rows import make_rows

CPU = torch.device("cpu")


def capture(function):
    graph = graphs.NPUGraph()
    with graphs.graph(graph):
        return graph, function()


def test_a_replay_sees_new_values_but_not_new_tensors_or_scalars():
    inputs = {"fixed": torch.tensor([1.0]), "rebound": torch.tensor([10.0]), "scale": 2}
    graph, output = capture(
        lambda: (inputs["fixed"] + inputs["rebound"]).reshape(1, 1) * inputs["scale"]
    )
    inputs["fixed"].fill_(3)
    inputs.update(rebound=torch.tensor([50.0]), scale=7)
    graph.replay()
    assert output.tolist() == [[(3 + 10) * 2]]


@pytest.mark.parametrize(
    "sync",
    [
        torch.Tensor.item,
        bool,
        torch.nonzero,
        lambda x: x.tolist(),
        lambda x: x.cpu(),
        lambda x: x[x > 0],
    ],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_sync_during_capture_raises(sync, mode):
    x = torch.ones(1)
    with mode(), pytest.raises(RuntimeError, match="syncs with the host"):
        capture(lambda: sync(x))
    assert x.tolist() == [1]


def test_a_replay_waits_for_the_update_of_its_task():
    x, event, add = torch.zeros(1), graphs.ExternalEvent(), graphs.kernel(torch.add)

    def model():
        event.wait()
        return add(x, 1), graphs.graph_task_group_end(None)

    graph, (output, task) = capture(model)
    graph.replay()
    with pytest.raises(RuntimeError, match="would hang"):
        graph.replay()
    graphs.graph_task_update_begin(None, task)
    add(x, 5)
    graphs.graph_task_update_end(None)
    assert output.item() == 1
    event.record()
    assert output.item() == 5


@pytest.mark.parametrize("method", ["standard", "coupled"])
def test_drafting_and_verifying_replay_on_fewer_requests(backend, method):
    if backend.name == "triton" and not is_active():
        pytest.skip("only the emulator records the interpreter's launches")
    logits = torch.zeros(4, 3, 300)
    columns = {"temperature": torch.zeros(4), "top_p": torch.ones(4)}
    columns |= {name: torch.zeros(4, dtype=torch.int64) for name in ("seeds", "positions")}

    def step(num_reqs):
        batch = SamplingBatch(
            **{name: column[:num_reqs] for name, column in columns.items()},
            method=method,
            hints=Hints(),
        )
        q = logits[:num_reqs, :2] * 0.7
        drafts = torch.stack([sample_draft(q[:, i], batch, i, backend=backend) for i in (0, 1)], 1)
        return backend.verify(logits[:num_reqs].flatten(0, 1), None, drafts, batch, None).token_ids

    graph, replayed = capture(lambda: step(4))
    for num_reqs in (4, 3, 1):
        logits.fill_(torch.nan)[:num_reqs] = make_rows("normal", num_reqs * 3, 300, num_reqs).view(
            num_reqs, 3, -1
        )
        for name, value in {
            "temperature": 0.9,
            "top_p": 0.8,
            "seeds": num_reqs,
            "positions": 9,
        }.items():
            columns[name][:num_reqs] = value
        graph.replay()
        assert replayed[:num_reqs].equal(step(num_reqs))


@pytest.mark.parametrize("mode", [DraftMode.SAMPLED, DraftMode.ADAPTIVE])
@pytest.mark.parametrize("method", ["standard", "coupled"])
def test_a_captured_draw_uploads_no_constant_that_its_warm_up_has_not(monkeypatch, method, mode):
    """An upload during a capture fails on a device. This shape is no other test's."""
    sampler = DraftSampler(TorchBackend(), method, (2, 3, 777), torch.float32, CPU, mode)
    logits = make_rows("normal", 2, 777, 0)
    warm = [sampler.sample(logits, step, captured=False) for step in range(3)]
    monkeypatch.delattr(torch, "tensor")
    for step, tokens in enumerate(warm):
        assert sampler.sample(logits, step, captured=True).equal(tokens)
