"""What the compiler emits gives the torch back end's tokens, and a fault in it would show."""

import re
from collections import Counter

import pytest
import torch

from ascend_spec import sample_draft, verify
from ascend_spec.ops.native import TIMED_ROWS
from ascend_spec.ops.torch_backend import TorchBackend
from ascend_spec.ops.triton_backend import TritonBackend
from ascend_spec.ops.triton_backend.common import SCAN_WIDTH
from ascend_spec.trial.warmup import Calls
from tests.ops.compiled_ir.device import CORES, executing
from tests.ops.compiled_ir.memory import DeviceFault
from tests.ops.compiled_ir.variants import CPU, SERVERS, compiled_by
from tests.support.rows import ROW_KINDS, make_rows
from tests.support.simulation import METHODS, make_batch

VOCAB = 151_936
EXTENDED = pytest.mark.extended
MIXED = {"temperature": [0.0, 1.0, 0.7, 1.3], "top_k": [0, 0, 50, 3000], "top_p": [1, 0.95, 0.9, 1]}


def step(backend, target, draft, method, seed=0, **params):
    """Drafts and verifies [B, K + 1, V] logits, and returns all that came of it."""
    batch = make_batch(len(target), method=method, seeds=torch.arange(len(target)) + seed, **params)
    steps = [
        sample_draft(rows, batch, i, backend=backend) for i, rows in enumerate(draft.unbind(1))
    ]
    result = verify(target, torch.stack(steps, 1), batch, draft_logits=draft, backend=backend)
    return [tensor.tolist() for tensor in (*steps, *vars(result).values())]


def assert_same(*args, **kwargs):
    with executing():
        found = step(TritonBackend(CPU, CORES), *args, **kwargs)
    assert found == step(TorchBackend(), *args, **kwargs)


@pytest.mark.parametrize(
    ("server", "vocab"),
    [("bf16", 4500), *(pytest.param(name, VOCAB, marks=EXTENDED) for name in SERVERS)],
)
def test_every_kernel_in_the_start_up_check(server, vocab):
    dtype, spec = SERVERS[server]
    calls = Calls(vocab, dtype, CPU, spec=spec)
    native = TritonBackend(CPU, 3, native=dict.fromkeys(calls.jobs(), TIMED_ROWS))
    with executing() as launches:
        for backend, chosen in ((TritonBackend(CPU, 3), calls.check()), (native, calls.jobs())):
            for name, call in chosen.items():
                assert call(backend).equal(call(TorchBackend())), name
    assert {launch.binary for launch in launches} == set(compiled_by(server))


@pytest.mark.parametrize(
    ("kind", "vocab"),
    [
        ("peaked", VOCAB),
        *(pytest.param(kind, VOCAB, marks=EXTENDED) for kind in ROW_KINDS[1:]),
        pytest.param("normal", 262_208, marks=EXTENDED),
        pytest.param("peaked", 524_288, marks=EXTENDED),
    ],
)
def test_hard_rows(kind, vocab):
    target = make_rows(kind, 8, vocab, seed=0).view(4, 2, -1)
    draft = target[:, :1] + make_rows("normal", 1, vocab, seed=1) / 4
    assert_same(target.bfloat16(), draft.bfloat16(), "standard", **MIXED)


def test_the_summaries_of_several_drafts_read_nothing_past_their_arguments():
    target = make_rows("normal", 8, 300, seed=0).view(2, 4, -1).bfloat16()
    assert_same(target, target[:, :3] * 0.8, "block")


@EXTENDED
@pytest.mark.parametrize("method", METHODS)
def test_logits_of_the_real_pair(method):
    from tests.ops.compiled_ir.real_logits import target_and_draft

    target, draft = (rows.view(8, 4, -1) for rows in target_and_draft(32, VOCAB))
    params = {name: values * 2 for name, values in MIXED.items()}
    assert_same(target, draft[:, :3], method, **params)


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_nan_is_caught_in_any_lane_and_beside_infinities(temperature):
    target = make_rows("normal", 6, 4500, seed=0).bfloat16()
    target[:, 5], target[:, 6] = torch.inf, -torch.inf
    for row, token in enumerate([0, 7, 4095, 4096, 4499]):
        target[row, token] = torch.nan
    batch, backend = make_batch(6, temperature=temperature), TritonBackend(CPU, CORES)
    with executing():
        result = verify(target[:, None], torch.zeros(6, 0).int(), batch, backend=backend)
    assert result.token_ids[:, 0].tolist() == [-1] * 5 + [5]


@pytest.mark.parametrize(("temperature", "most_repeats"), [(0.0, 262), (1.0, 460), (0.7, 590)])
def test_the_scans_work_for_a_piece_of_a_row(temperature, most_repeats):
    """Each core takes many pieces here, as in a large batch. Each row also has a draw's noise."""
    target = make_rows("normal", 4, VOCAB, seed=0).bfloat16()[:, None]
    batch = make_batch(4, temperature=temperature)
    with executing() as launches:
        verify(target, torch.zeros(4, 0).int(), batch, backend=TritonBackend(CPU, 2))
    counts = sum(launches[0].by_core, Counter())
    assert counts["repeats"] / (4 * -(-VOCAB // SCAN_WIDTH.value)) <= most_repeats
    assert counts["overlapped bytes"] > 0.9 * target.nbytes


def one_buffer_for_all(text):
    floats = r'(?<=pointer_cast"\()%\d+(?=\).*xf32, #hivm.address_space<ub>)'
    return re.sub(floats, re.search(floats, text)[0], text)


FAULTS = {
    "a wrong instruction": ("scan", lambda text: text.replace("@vexp_", "@vabs_"), None),
    "buffers that overlap": ("scan", one_buffer_for_all, None),
    "a read past the row": (
        "scan",
        lambda text: text.replace('"affine.min"', '"affine.max"'),
        "out of bounds",
    ),
    "a flag that is never set": (
        "recover",
        lambda text: re.sub(r'.*"hivm.hir.set_flag"\(\).*\n', "", text, count=1),
        "would wait for ever",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(fault):
    (kernel, plant, error), backend = FAULTS[fault], TritonBackend(CPU, 3)
    call = Calls(4500, torch.bfloat16, CPU).warmup()["no filter"]
    with executing(lambda name, text: plant(text) if name.startswith(kernel) else text):
        if error:
            with pytest.raises(DeviceFault, match=error):
                call(backend)
        else:
            assert not call(backend).equal(call(TorchBackend()))
