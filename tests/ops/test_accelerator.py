"""Tests what only compiled kernels can show, or are fast enough for. Needs an NPU or CUDA GPU."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from ascend_spec import sample_draft, verify
from ascend_spec.ops.torch_backend import TorchBackend
from ascend_spec.trial.backends import choose_backend
from tests.support.device import ACCELERATOR
from tests.support.reference import distribution, fits
from tests.support.rows import ROW_KINDS, make_rows
from tests.support.simulation import DTYPES, METHODS, Simulation, make_batch, over_accepting

pytestmark = pytest.mark.skipif(not ACCELERATOR, reason="needs an NPU or a CUDA GPU")
on_cuda = pytest.mark.skipif(str(ACCELERATOR) != "cuda", reason="needs a CUDA GPU")

VOCAB = 151_936
MIXED = {
    "temperature": [1, 0, 0.6, 1, 1, 2, 1, 1, 0.8, 1.3],
    "top_k": [0, 0, 50, 0, 1, 700, 20_000, 0, 3000, 0],
    "top_p": [1, 1, 0.9, 0.951, 1, 0.8, 1, 1, 0.517, 0.99],
    "min_p": [0, 0, 0, 0, 0, 0, 0, 0.021, 0.001, 0],
}
SIZE = len(MIXED["temperature"])


def step(backend, target, draft, batch):
    drafts = torch.stack([sample_draft(draft[:, i], batch, i, backend=backend) for i in (0, 1)], 1)
    return verify(target, drafts, batch, draft_logits=draft, backend=backend).token_ids


def mixed_step(kind, method, dtype=torch.bfloat16, vocab=VOCAB, seed=0):
    target = make_rows(kind, SIZE * 3, vocab, seed).view(SIZE, 3, -1)
    draft = target[:, :2] + make_rows("normal", 2, vocab, seed + 1) / 4
    batch = make_batch(SIZE, method=method, **MIXED)
    return target.to(ACCELERATOR, dtype), draft.to(ACCELERATOR, dtype), batch.to(ACCELERATOR)


@pytest.fixture(scope="module", params=["torch", "triton"])
def chosen(request):
    return choose_backend(request.param, VOCAB, torch.bfloat16, ACCELERATOR).backend


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_auto_chooses_the_kernels(dtype):
    choice = choose_backend("auto", VOCAB, dtype, ACCELERATOR)
    assert (choice.backend.name, choice.warning) == ("triton", None)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("kind", ROW_KINDS)
@pytest.mark.parametrize("vocab", [50_257, 262_144])
def test_filters_match_the_definition_on_whole_vocabularies(backend, kind, dtype, vocab):
    logits, batch = make_rows(kind, SIZE, vocab, seed=0).to(dtype), make_batch(SIZE, **MIXED)
    thresholds = backend.summarise(logits[:, None], batch)[:, 0, 1]
    for index in batch.temperature.nonzero()[:, 0]:
        row, params = logits[index], {name: values[index] for name, values in MIXED.items()}
        # Sums in fp32 place a top-p threshold no more exactly than this.
        slack = 1e-5 if params["top_p"] < 1 else 0
        fewest, most = (
            distribution(row, **params | {"top_p": params["top_p"] + sign * slack}).count_nonzero()
            for sign in (-1, 1)
        )
        possible = distribution(row, params["temperature"]) > 0
        assert fewest <= ((row.float() >= thresholds[index]) & possible).sum() <= most, params


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("kind", ROW_KINDS)
def test_the_back_ends_agree_on_a_whole_vocabulary(triton, kind, dtype, method):
    inputs = mixed_step(kind, method, dtype)
    assert step(triton.inner, *inputs).equal(step(TorchBackend(), *inputs))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("sampled", [False, True], ids=["argmax", "sampled"])
@pytest.mark.parametrize("params", [{}, {"temperature": 1.5, "top_k": 3, "top_p": 0.75}], ids=str)
def test_the_joint_distribution_is_the_targets(triton, method, sampled, params):
    target, draft = make_rows("normal", 8, 4, seed=3).view(2, 4, 4) / 4
    simulation = Simulation(
        target, draft, method, sampled, length=3, params=params, token_ids=(0, 1, 129, 256)
    )
    drafting = partial(sample_draft, backend=triton)
    for sampler, exact in ((verify, True), (over_accepting, False)):
        tokens = simulation.run(partial(sampler, backend=triton), drafting)
        assert fits(tokens, simulation.joint()) == exact


@pytest.mark.parametrize("params", [{}, {"top_k": 50}, {"top_p": 0.97}], ids=str)
def test_draws_from_a_whole_vocabulary(triton, params):
    row, trials = (make_rows("peaked", 1, VOCAB, seed=0)[0] * 0.6).bfloat16(), 200_000
    logits = row.to(ACCELERATOR).expand(trials, -1)
    batch = make_batch(trials, **params).to(ACCELERATOR)
    tokens = sample_draft(logits, batch, 0, backend=triton.inner).cpu()
    assert fits(tokens, distribution(row, **params))
    assert not fits(tokens, distribution(row, temperature=1.02, **params))


@pytest.mark.parametrize("method", METHODS)
def test_repeated_steps_give_the_same_tokens(chosen, method):
    """Repeats must agree, since a data race or a sum in changing order would split the ranks."""
    target, draft, batch = mixed_step("peaked", method)
    tokens, summaries = step(chosen, target, draft, batch), chosen.summarise(target, batch)
    sampled = batch.temperature > 0
    for _ in range(30):
        assert step(chosen, target, draft, batch).equal(tokens)
        assert chosen.summarise(target, batch)[sampled].equal(summaries[sampled])


def test_leftovers_in_fresh_memory_change_nothing(triton, monkeypatch):
    inputs = [mixed_step("peaked", method) for method in METHODS]
    expected = [step(triton.inner, *arguments) for arguments in inputs]
    new_empty = torch.Tensor.new_empty

    def poisoned(*args, **kwargs):
        fresh = new_empty(*args, **kwargs)
        return fresh.fill_(torch.nan if fresh.is_floating_point() else 1)

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)
    assert all(
        step(triton.inner, *arguments).equal(e)
        for arguments, e in zip(inputs, expected, strict=True)
    )


@on_cuda
@pytest.mark.parametrize("method", METHODS)
def test_a_captured_step_replays_on_new_inputs(chosen, method):
    """A step can be captured and replayed, which also shows that it has no sync."""
    target, draft, batch = mixed_step("normal", method)
    before = step(chosen, target, draft, batch)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = step(chosen, target, draft, batch)
    for old, new in zip((target, draft), mixed_step("peaked", method), strict=False):
        old.copy_(new)
    batch.seeds.add_(100)
    graph.replay()
    assert replayed.equal(step(chosen, target, draft, batch))
    assert not replayed.equal(before)


def test_a_batch_is_uploaded_from_pinned_memory(monkeypatch):
    """Uploads use pinned memory, as any other would make them wait for the device's queue."""
    batch, pinned, to = make_batch(SIZE, **MIXED), [], torch.Tensor.to

    def recording(tensor, *args, **kwargs):
        pinned.append(tensor.is_pinned())
        return to(tensor, *args, **kwargs)

    monkeypatch.setattr(torch.Tensor, "to", recording)
    batch.to(ACCELERATOR)
    assert pinned == [True] * 6


@on_cuda
def test_nothing_compiles_after_the_start_up_check(monkeypatch):
    from triton import knobs

    backend = choose_backend("triton", VOCAB, torch.bfloat16, ACCELERATOR).backend
    compiled = []
    monkeypatch.setattr(knobs.runtime, "jit_cache_hook", lambda fn, **_: compiled.append(fn))
    for method in METHODS:
        target, draft, batch = mixed_step("peaked", method)
        for variant in (batch, replace(batch, top_k=None, top_p=None, min_p=None)):
            step(backend, target, draft, variant)
    assert not compiled
    step(backend, target, draft.half(), batch)
    assert compiled, "this test cannot see a compile"
