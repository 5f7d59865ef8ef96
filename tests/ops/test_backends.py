"""The back ends agree, and the Triton one serves only after it has shown that."""

import re
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ascend_spec import sample_draft, verify
from ascend_spec.ops import triton_backend
from ascend_spec.ops.torch_backend import TorchBackend
from ascend_spec.ops.triton_backend import TritonBackend
from ascend_spec.options import ConfigError
from ascend_spec.policy.draft_mode import DraftMode
from ascend_spec.step.inputs import StepInputs
from ascend_spec.step.layout import RowLayout
from ascend_spec.step.requests import Request, RequestBatch
from ascend_spec.step.verifier import Verifier
from ascend_spec.trial.backends import choose_backend
from ascend_spec.trial.warmup import Calls, WarmupSpec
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


class Recording(TritonBackend):
    launches_nothing = False

    def _launch(self, kernel, items, args):
        self.launched = [*getattr(self, "launched", ()), kernel.fn.__name__.removesuffix("_kernel")]
        if not self.launches_nothing:
            super()._launch(kernel, items, args)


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
        r"compiling and checking the kernels.* compiled and checked in [\d.]+ s\.", " ".join(said)
    )


@pytest.mark.skipif(bool(ACCELERATOR), reason="needs Triton's interpreter")
@pytest.mark.parametrize(
    ("faulty", "cause"),
    [(Miscompiled, "where the CPU gives"), (Uncompilable, "overflow")],
)
def test_faulty_kernels_are_refused_when_asked_for(monkeypatch, faulty, cause):
    monkeypatch.setattr(triton_backend, "TritonBackend", faulty)
    with pytest.raises(ConfigError, match=f"start-up check.*{cause}.*Set backend to"):
        choose_backend("triton", 500, torch.float32, CPU)


@pytest.mark.slow
@pytest.mark.skipif(bool(ACCELERATOR), reason="needs Triton's interpreter")
@pytest.mark.parametrize(
    ("job", "kernels"),
    [
        ("argmax", ["finish"]),
        ("small top-k", ["scan", "score", "finish", "recover"]),
        ("deep cut", ["scan", "score", "finish", "recover"]),
    ],
)
def test_native_operators_take_a_job_at_their_sizes_and_give_the_same_tokens(job, kernels):
    call = Calls(300, torch.bfloat16, CPU, spec=WarmupSpec(draft_mode=DraftMode.ARGMAX)).jobs()[job]
    here, elsewhere = Recording(CPU, native={job: [4]}), Recording(CPU, native={job: [64, 512]})
    assert call(here).equal(call(TorchBackend()))
    assert here.launched == kernels
    elsewhere.launches_nothing = True
    call(elsewhere)
    assert len(elsewhere.launched) > len(kernels)


@pytest.mark.skipif(bool(ACCELERATOR), reason="needs Triton's interpreter")
@pytest.mark.parametrize(
    ("seeded", "is_offline", "logprobs_mode", "by_kernels"),
    [
        (False, False, None, False),
        (True, False, None, True),
        (False, True, None, True),
        (False, False, "processed_logprobs", True),
    ],
)
def test_what_must_repeat_never_depends_on_the_contest(
    seeded, is_offline, logprobs_mode, by_kernels
):
    backend, layout = Recording(CPU, native={"deep cut": [4]}), RowLayout([1, 1], CPU)
    backend.launches_nothing = True
    requests = [Request(id=str(i), seed=i, seeded=seeded and i == 1, top_p=0.9) for i in range(2)]
    inputs = StepInputs(
        requests=RequestBatch(requests, "standard", 300, CPU),
        layout=layout,
        logits=make_rows("normal", 2, 300, 0),
        drafts=torch.zeros(2, 0, dtype=torch.int32),
        positions=torch.arange(2),
        logprobs_mode=logprobs_mode,
    )
    Verifier(backend, all_repeat=is_offline).run(inputs)
    assert ("filter" in backend.launched[: backend.launched.index("finish")]) == by_kernels
