"""The back ends suit the NPU: no sync, no AI CPU, no missing operator, no late compile."""

import itertools
import re
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.jit import mangle_type

from ascend_spec import sample_draft, verify
from ascend_spec.emulator.strictness import as_on_the_device
from ascend_spec.ops import noise
from ascend_spec.ops.torch_backend import TorchBackend
from ascend_spec.ops.triton_backend import TritonBackend
from ascend_spec.policy.draft_mode import DraftMode
from ascend_spec.sampling.sequence_parallel import split_inputs_tp_to_sp
from ascend_spec.step.drafts import DraftSampler
from ascend_spec.step.faults import faults_of_nan_rows, nan_rows
from ascend_spec.step.inputs import GrammarMask, StepInputs
from ascend_spec.step.layout import DeviceRowLayout, RowLayout
from ascend_spec.step.logprobs import with_named_tokens
from ascend_spec.step.lookup import Lookup
from ascend_spec.step.requests import Request, RequestBatch
from ascend_spec.step.verifier import Verifier
from ascend_spec.trial.warmup import Calls, WarmupSpec
from tests.support.simulation import DTYPES, METHODS, make_batch

VOCAB = 48_001  # The longest axis that a 310P scatters along is shorter.
PARAMS = [
    {"temperature": 0.0},
    {},
    {"min_p": 0.1},
    {"top_p": 0.9},
    {"top_k": 5, "top_p": 0.9},
    {"top_k": [0, 900]},
]


class Recorded(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, tuple) or getattr(result, "is_meta", False):
            self.seen.add(func)
        return result


def step_with_every_edit(dtype):
    meta, vocab = torch.device("meta"), VOCAB
    layout = RowLayout([3, 2], meta)
    lists = {"allowed_token_ids": [1], "bad_words": [[1, 2]], "logit_bias": {3: 1.0}}
    lists |= {"prompt_token_ids": [4], "output_token_ids": [5], "stop_token_ids": [0]}
    requests = [Request(id=id, seed=0, repetition_penalty=2, min_tokens=9, **lists) for id in "ab"]
    drafts = torch.empty(2, 2, dtype=torch.int32, device=meta)
    return StepInputs(
        requests=RequestBatch(requests, "standard", vocab, meta),
        layout=layout,
        # Strided, as the host's are if its vocabulary is padded.
        logits=torch.empty(layout.num_rows, vocab + 63, dtype=dtype, device=meta)[:, :vocab],
        drafts=drafts,
        positions=drafts[:, 0].long(),
        given_tokens={1: 7},
        grammar=GrammarMask(np.array([1]), np.zeros((1, 4), np.int32)),
        logprobs_mode="processed_logits",
    )


def run_every_path(dtype):
    """Tensors hold no values, so a read by the host raises."""
    step = step_with_every_edit(dtype)
    Verifier(TorchBackend()).run(step)
    for method, params, vocab in itertools.product(METHODS, PARAMS, (100, VOCAB)):
        batch = make_batch(2, method=method, **params).to("meta")
        logits = torch.empty(2, 3, vocab, dtype=dtype, device="meta")
        drafts = torch.stack([sample_draft(logits[:, 0], batch, step) for step in (0, 1)], 1)
        verify(logits, drafts, batch, draft_logits=logits[:, :2].contiguous())
        verify(logits[0], drafts, batch, cu_num_logits=batch.seeds.new_empty(3))
        TorchBackend().verify(logits.flatten(0, 1), None, drafts, batch, None, coupled=batch.seeds)
    rows, scores = batch.seeds, logits[:, 0].float()
    mode = DraftMode.ADAPTIVE
    sampler = DraftSampler(TorchBackend(), "standard", (4, 3, vocab), dtype, rows.device, mode)
    sampler.prepare(step.requests, rows)
    for at, captured in ((1, False), (rows[0], True)):
        sampler.logits_with_draw_on_top(logits[:, 0], at, captured)
    sampler.logits_with_draw_on_top(
        logits.flatten(0, 1)[:5, :2], 0, True, rows_per_req=2, offsets=rows
    )
    sampler.drop_drafts(2, 1, rows.int())
    with_named_tokens(drafts, {0: [1, 2, 3]}, 1)
    faults_of_nan_rows(nan_rows(scores), rows)
    DeviceRowLayout(rows, 2, 2).by_request(scores)
    split_inputs_tp_to_sp(scores, 1, 3)


@pytest.fixture(scope="module")
def operators():
    with Recorded() as recorded, as_on_the_device("310P"):
        run_every_path(torch.float16)
    return recorded.seen


def test_a_310p_runs_every_path_on_its_vector_cores(operators):
    """The fixture stops at the first operator that it would not."""
    assert {torch.ops.aten.sort.values, torch.ops.aten.topk.default} <= operators


def test_a_910b_does_too():
    with torch.inference_mode(), as_on_the_device("910B"):
        run_every_path(torch.bfloat16)


@pytest.mark.parametrize(("chip", "dtype"), [("910B", torch.float32), ("310P", torch.float16)])
def test_the_torch_back_end_gives_the_cpus_tokens_with_the_devices_arithmetic(chip, dtype):
    spec, cpu = WarmupSpec(draft_mode=DraftMode.ADAPTIVE), torch.device("cpu")
    calls = Calls(11_000, dtype, cpu, spec=spec).check()
    on_the_cpu = {name: call(TorchBackend()).tolist() for name, call in calls.items()}
    with torch.inference_mode(), as_on_the_device(chip):
        assert {name: call(TorchBackend()).tolist() for name, call in calls.items()} == on_the_cpu


def test_the_start_up_check_sees_counters_that_were_summed_in_fp32(monkeypatch):
    def rounded(key, counters, exact=noise._uniforms_at):
        return exact(key, counters.float().int())

    call = Calls(11_000, torch.float32, torch.device("cpu")).check()["a drafter's graph"]
    right = call(TorchBackend())
    monkeypatch.setattr(noise, "_uniforms_at", rounded)
    assert not torch.equal(call(TorchBackend()), right)


@pytest.mark.parametrize("stream", noise.Stream)
def test_the_noise_is_exact_at_every_step(stream):
    steps = torch.arange(noise.MAX_DRAFTS)
    key = noise.keys(steps, steps)
    expected = torch.cat([noise.uniforms(key[None, at], stream, 40, at) for at in steps.tolist()])
    with as_on_the_device():
        assert torch.equal(noise.uniforms(key, stream, 40, steps), expected)
        assert torch.equal(noise.uniforms(key[-1:], stream, 40, len(steps) - 1), expected[-1:])


@pytest.mark.slow
def test_torch_npu_implements_every_operator(operators):
    wheels = list(Path(sys.prefix).glob("reference/torch_npu-*.whl"))
    if not wheels:
        pytest.skip("scripts/test.sh fetches the torch_npu wheel that lists them")
    with zipfile.ZipFile(wheels[0]) as wheel:
        listing = wheel.read("torch_npu/csrc/aten/npu_native_functions_by_codegen.yaml").decode()
    listed = set(re.findall(r"^\s*- (?:func: )?([\w.]+)", listing, flags=re.MULTILINE))

    def is_available(operator):
        def composite(kind):
            return torch._C._dispatch_has_kernel_for_dispatch_key(
                operator.name(), f"Composite{kind}"
            )

        if composite("ExplicitAutograd") or composite("ImplicitAutograd") or operator.is_view:
            return True
        # Torch derives such an operator from its form with an `out` argument.
        base = operator.overloadpacket.__name__.removesuffix("_")
        has_out = any(re.fullmatch(rf"{base}\.\w*out", name) for name in listed)
        derived = composite("ExplicitAutogradNonFunctional") and has_out
        return derived or operator.name().removeprefix("aten::") in listed

    assert len(operators) > 40
    assert not is_available(torch.ops.aten.special_bessel_j0.default)
    assert not [operator for operator in operators if not is_available(operator)]


class Signatures(TritonBackend):
    def __init__(self):
        super().__init__(torch.device("cpu"))
        self.seen = set()

    def _launch(self, kernel, items, args):
        options = getattr(kernel, "kwargs", None) or vars(kernel)  # Interpreted, or compiled.
        assert set(options["do_not_specialize"]) == {
            name for name in kernel.arg_names if not name.isupper()
        }
        values = {name: getattr(args, name) for name in kernel.arg_names}
        kinds = [value if name.isupper() else mangle_type(value) for name, value in values.items()]
        self.seen.add((kernel, *kinds))


@pytest.mark.parametrize("sampled", [False, True])
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_start_up_check_compiles_what_serving_launches_and_no_more(dtype, method, sampled):
    at_start, serving, cpu = Signatures(), Signatures(), torch.device("cpu")
    spec = WarmupSpec(
        method=method,
        draft_mode=DraftMode.SAMPLED if sampled else DraftMode.ARGMAX,
        token_dtype=torch.int32,
    )
    for call in Calls(9001, dtype, cpu, spec=spec).warmup().values():
        call(at_start)
    sampler = DraftSampler(serving, method, (16, 5, 9001), dtype, cpu) if sampled else None
    verifier = Verifier(serving, sampler, torch.int32)
    edits = [{}, {"logit_bias": {1: 1.0}}, {"presence_penalty": 1.0}]
    for counts, params, edit in itertools.product(([1, 1], [6] * 16, [2, 6]), PARAMS[:5], edits):
        layout = RowLayout(counts, cpu)
        requests = [Request(id=str(i), seed=0, **params, **edit) for i in range(layout.num_reqs)]
        inputs = StepInputs(
            requests=RequestBatch(requests, method, 9001, cpu),
            layout=layout,
            logits=torch.zeros(layout.num_rows, 9001, dtype=dtype),
            drafts=torch.zeros(layout.num_reqs, layout.rows_per_req - 1, dtype=torch.int32),
            positions=torch.arange(layout.num_reqs),
            grammar=GrammarMask(np.array([0]), np.zeros((1, 282), np.int32)),
        )
        with as_on_the_device():
            verifier.run(inputs)
        for captured in (False, True) if sampled else ():
            sampler.sample(inputs.logits[: layout.num_reqs], 0, captured)
    for num_lookups, may_replace in itertools.product((0, 4), (None, [True])):
        step = torch.zeros(1, 8, dtype=torch.int32), torch.zeros(1, 3, dtype=torch.int64)
        Lookup(serving, 4, 10**6, cpu).run([2], *step, num_lookups, may_replace)
    assert serving.seen == at_start.seen


def test_rows_past_two_to_the_31_elements(triton):
    """The rows lie far apart in memory that is never touched, and so never mapped."""
    stride = 2**30
    logits = torch.empty(2 * stride + 300, dtype=torch.bfloat16).as_strided((3, 300), (stride, 1))
    logits.copy_(torch.eye(300)[[7, 150, 299]].log())
    drafts, batch = torch.tensor([[7, 150]]), make_batch(1, top_k=2)
    for backend in (triton, TorchBackend()):
        assert backend.verify(logits, None, drafts, batch, None).token_ids.tolist() == [
            [7, 150, 299]
        ]
