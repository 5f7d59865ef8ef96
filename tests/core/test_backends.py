"""The back ends agree, and the Triton one serves only after it has shown that."""

import re
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ascend_spec import backends, sample_draft, verify
from ascend_spec.backends import choose_backend
from ascend_spec.ops import triton_backend
from ascend_spec.ops.torch_backend import TorchBackend
from ascend_spec.ops.triton_backend import TritonBackend
from ascend_spec.options import ConfigError
from tests.support.device import ACCELERATOR
from tests.support.rows import ROW_KINDS, make_rows
from tests.support.simulation import DTYPES, METHODS, make_batch

CPU = torch.device("cpu")
SIZE = 3


def each_request(values):
    return st.lists(values, min_size=SIZE, max_size=SIZE)


@pytest.mark.slow
@pytest.mark.extended
@pytest.mark.parametrize("method", METHODS)
@settings(max_examples=12)
@given(
    kind=st.sampled_from(ROW_KINDS),
    vocab=st.sampled_from([2, 127, 130, 1000, 4097, 9001]),
    dtype=st.sampled_from(DTYPES),
    seed=st.integers(0, 1000),
    sampled=st.booleans(),
    num_drafts=each_request(st.integers(0, 2)),
    temperature=each_request(st.sampled_from([1.0, 0.0, 0.4, 2.5])),
    top_k=st.one_of(each_request(st.integers(1, 9)), each_request(st.integers(0, 9001))),
    top_p=each_request(st.sampled_from([1.0, 0.013, 0.517, 0.951])),
    min_p=each_request(st.sampled_from([0.0, 0.0, 0.021, 0.37])),
)
def test_same_seeds_give_the_same_tokens(
    triton, method, kind, vocab, dtype, seed, sampled, num_drafts, **params
):
    target = make_rows(kind, SIZE * 3, vocab, seed).view(SIZE, 3, -1)
    draft = (target[:, :2] + make_rows("normal", 2, vocab, seed + 1) / 4).to(dtype)
    batch = make_batch(SIZE, method=method, seeds=torch.arange(SIZE) + seed, **params)
    counts = torch.tensor(num_drafts)
    logits = target.to(dtype)[torch.arange(3) <= counts[:, None]]
    bounds = torch.cat([torch.zeros(1, dtype=torch.int64), (counts + 1).cumsum(0)])

    def run(backend):
        steps = [sample_draft(draft[:, step], batch, step, backend=backend) for step in range(2)]
        drafts = torch.stack(steps, dim=1) if sampled else draft.argmax(2)
        q = draft if sampled else None
        result = verify(
            logits, drafts, batch, draft_logits=q, cu_num_logits=bounds, backend=backend
        )
        return [tensor.tolist() for tensor in (*steps, *vars(result).values())]

    assert run(triton) == run(TorchBackend())


@pytest.mark.slow
@pytest.mark.parametrize("method", ["standard", "block"])
@pytest.mark.extended
def test_they_agree_where_every_outcome_is_likely(triton, method):
    target, draft = (make_rows("normal", 96, 4, seed).view(24, 4, 4) / 3 for seed in (0, 1))
    batch, draft = make_batch(24, method=method), draft[:, :3]
    drafts = torch.stack([sample_draft(draft[:, step], batch, step) for step in range(3)], dim=1)
    for q in (draft, None):
        expected = verify(target, drafts, batch, draft_logits=q)
        assert len(expected.num_accepted.unique()) >= 3
        found = verify(target, drafts, batch, draft_logits=q, backend=triton)
        assert found.token_ids.equal(expected.token_ids)


class Miscompiled(TritonBackend):
    def verify(self, logits, cu_num_logits, drafts, batch, q, **serving):
        return super().verify(
            logits, cu_num_logits, drafts, replace(batch, seeds=batch.seeds + 1), q, **serving
        )


class Uncompilable(TritonBackend):
    def _launch(self, *args):
        raise RuntimeError("ub overflow")


@pytest.mark.skipif(bool(ACCELERATOR), reason="needs Triton's interpreter")
def test_a_cpu_gets_the_torch_back_end_unless_it_asks():
    assert choose_backend("auto", 500, torch.bfloat16, CPU).backend.name == "torch"
    said = []
    choice = choose_backend("triton", 500, torch.bfloat16, CPU, log=said.append)
    assert choice.backend.name == "triton"
    assert re.fullmatch(
        r"compiling the kernels.* compiled and checked in [\d.]+ s\.", " ".join(said)
    )


@pytest.mark.parametrize(
    ("faulty", "cause"),
    [(Miscompiled, "where the CPU gives"), (Uncompilable, "overflow")],
)
def test_faulty_kernels_are_refused_when_asked_for(monkeypatch, faulty, cause):
    monkeypatch.setattr(triton_backend, "TritonBackend", faulty)
    with pytest.raises(ConfigError, match=f"start-up check.*{cause}.*Set backend to"):
        choose_backend("triton", 500, torch.float32, ACCELERATOR or CPU)


@pytest.fixture
def device(monkeypatch):
    """Returns a CPU that is taken for an accelerator, on which the kernels do not compile."""
    monkeypatch.setattr(triton_backend, "TritonBackend", Uncompilable)
    monkeypatch.setattr(backends, "_is_accelerator", lambda device: True)
    return torch.device("cpu", 0)


def test_auto_falls_back_with_a_warning(device):
    choice = choose_backend("auto", 500, torch.float32, device)
    assert choice.backend.name == "torch"
    assert "ub overflow" in choice.warning


@pytest.mark.parametrize(
    ("wanted", "first"), [("auto", "ub overflow.* Also, "), ("torch", "spec: ")]
)
def test_a_torch_back_end_that_errs_on_the_device_never_serves(monkeypatch, device, wanted, first):
    warmup_calls = backends.warmup_calls

    def wrong_on_the_device(vocab, dtype, on, has_nan, spec):
        for call in warmup_calls(vocab, dtype, on):
            yield lambda backend, call=call: call(backend) + (on == device)

    monkeypatch.setattr(backends, "warmup_calls", wrong_on_the_device)
    with pytest.raises(ConfigError, match=f"{first}the torch back end failed.*ASCEND_SPEC=0"):
        choose_backend(wanted, 500, torch.float32, device)


def test_kernels_that_fail_on_another_rank_serve_on_none(monkeypatch, device):
    monkeypatch.setattr(triton_backend, "TritonBackend", lambda device: TorchBackend())
    assert choose_backend("auto", 500, torch.float32, device).warning is None
    elsewhere = iter([None, "ub overflow", None])  # Triton is there; its check; that of torch.
    choice = choose_backend(
        "auto", 500, torch.float32, device, on_any_rank=lambda _: next(elsewhere)
    )
    assert "ub overflow" in choice.warning


def test_a_device_without_nan_passes_a_check_without_nan(monkeypatch, device):
    warmup_calls = backends.warmup_calls

    def saturating(vocab, dtype, on, has_nan, spec):
        for call in warmup_calls(vocab, dtype, on, has_nan, spec):
            yield lambda backend, call=call: call(Saturating() if on == device else backend)

    class Saturating(TorchBackend):
        def verify(self, logits, *rest, **serving):
            return super().verify(logits.nan_to_num(), *rest, **serving)

    monkeypatch.setattr(backends, "warmup_calls", saturating)
    with pytest.raises(ConfigError, match="the torch back end failed"):
        choose_backend("torch", 500, torch.float32, device)
    assert choose_backend("torch", 500, torch.float32, device, has_nan=False).warning is None
