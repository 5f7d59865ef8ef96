"""A binary that is launched directly gets what Triton's own launcher would hand it."""

from copy import copy

import pytest
import torch

from ascend_spec.ops.triton_backend import TritonBackend
from ascend_spec.ops.triton_backend.launcher import Launcher, _Binaries
from ascend_spec.policy.draft_mode import DraftMode
from ascend_spec.tools.bench.counting import kernels_stubbed
from ascend_spec.trial.warmup import Calls, WarmupSpec
from tests.support.device import ACCELERATOR
from tests.support.simulation import make_batch

pytestmark = pytest.mark.skipif(bool(ACCELERATOR), reason="needs Triton's interpreter")
CPU = torch.device("cpu")


def launches(calls, forgetting):
    """Returns each launch's binary, grid and arguments, with a dtype in the place of a tensor."""
    found, backend = [], TritonBackend(CPU)

    def record(binary, *args):
        grid, given = args[:3], args[9:]
        kinds = [getattr(value, "dtype", value) for value in given]
        found.append((binary.name, binary.src.signature, binary.src.constants, grid, kinds))
        if forgetting:  # Every launch then goes through Triton.
            backend._launcher = Launcher()

    with kernels_stubbed(record):
        for call in calls:
            call(backend)
    return found


def test_the_binary_and_its_arguments_are_tritons():
    specs = [
        (torch.bfloat16, WarmupSpec()),
        (torch.float32, WarmupSpec(draft_dtype=torch.bfloat16, token_dtype=torch.int32)),
        (torch.bfloat16, WarmupSpec(draft_dtype=torch.float32)),
    ]
    calls = [
        call
        for dtype, spec in specs
        for call in Calls(300, dtype, CPU, True, spec).warmup().values()
    ]
    assert launches(calls, False) == launches(calls, True)


def verifying(dtype=torch.bfloat16, stride=300, coupled=torch.int64, filler=-1):
    """Returns a call on one row, whose stride can be anything without the memory to match."""
    logits = torch.zeros(300, dtype=dtype).as_strided((1, 300), (stride, 1))
    batch, drafts = make_batch(1, top_p=0.9), torch.zeros(1, 0).int()

    def call(backend):
        backend.mask(logits, torch.tensor([0]), torch.zeros(1, 10, dtype=torch.int32))
        flags = torch.zeros(1, dtype=coupled)
        backend.verify(logits, None, drafts, batch, None, coupled=flags, filler=filler)

    return call


@pytest.mark.parametrize(
    ("change", "parameter", "kind"),
    [
        ({"dtype": torch.float16}, "logits", "*fp16"),
        ({"coupled": torch.int32}, "coupled", "*i32"),
        ({"stride": 2**31 - 1}, "row_stride", "i32"),
        ({"stride": 2**31}, "row_stride", "i64"),
        ({"filler": -(2**31) - 1}, "filler", "i64"),
    ],
)
def test_an_argument_of_another_type_gets_its_own_binary(change, parameter, kind):
    calls = [verifying(), verifying(**change)] * 2
    direct = launches(calls, False)
    assert direct == launches(calls, True)
    assert kind in {signature.get(parameter) for _, signature, *_ in direct}


def test_every_argument_of_every_kernel_is_in_the_key():
    launched = {}

    class Recording(TritonBackend):
        def _launch(self, kernel, items, args):
            launched[kernel] = copy(args)

    spec = WarmupSpec(draft_mode=DraftMode.ADAPTIVE)
    for call in Calls(300, torch.bfloat16, CPU, spec=spec).warmup().values():
        call(Recording(CPU))
    assert len(launched) == 15
    for kernel, args in launched.items():
        key_of = _Binaries(kernel, args).key_of
        keys = [key_of(args)]
        for name in kernel.arg_names:
            value, changed = getattr(args, name), copy(args)
            for other in [value.double()] if torch.is_tensor(value) else [2**31, 2**63]:
                setattr(changed, name, other)
                keys.append(key_of(changed))
        assert len(set(keys)) == len(keys), kernel.fn.__name__


def test_without_a_direct_launch_each_goes_through_triton(monkeypatch):
    backend = TritonBackend(CPU, direct_launch=False)
    with kernels_stubbed():
        verifying()(backend)
        monkeypatch.setattr("triton.runtime.JITFunction.run", lambda *args, **kwargs: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            verifying()(backend)


def test_other_values_of_the_same_types_do_not_go_through_triton(monkeypatch):
    backend = TritonBackend(CPU)
    with kernels_stubbed():
        verifying()(backend)
        monkeypatch.delattr("triton.runtime.JITFunction.run")
        verifying(stride=2**31 - 1, filler=1)(backend)


def test_a_server_compiles_only_what_it_can_reach():
    def kernels(**spec):
        calls = Calls(300, torch.bfloat16, CPU, spec=WarmupSpec(**spec)).warmup().values()
        return {name.removesuffix("_kernel") for name, *_ in launches(calls, False)}

    plain = kernels(draft_mode=DraftMode.ARGMAX, grammar_masks=False, lookup="never")
    by_picks = {"scan", "edited_scan", "filter", "search", "pick", "finish"}
    drafting = {"draft_scan", "draft", "mask"}
    assert plain == by_picks - {"pick"} | {"score", "recover"}
    assert kernels(method="coupled", lookup="never") == by_picks | drafting
    assert kernels() - plain == drafting | {"surplus", "extend", "match", "copy"}
