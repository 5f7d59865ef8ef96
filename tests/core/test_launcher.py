"""A binary that is launched directly gets what Triton's own launcher would hand it."""

import pytest
import torch

from ascend_spec.bench.stubbing import kernels_stubbed
from ascend_spec.ops.triton_backend import TritonBackend
from ascend_spec.ops.triton_backend.launcher import Launcher
from ascend_spec.trials import Reach, trial_calls
from tests.support.device import ACCELERATOR

pytestmark = pytest.mark.skipif(bool(ACCELERATOR), reason="needs Triton's interpreter")
CPU = torch.device("cpu")


def launches(calls, forgetting):
    """Each as its binary, grid and arguments, with a dtype in the place of a tensor."""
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
    reaches = [
        (torch.bfloat16, Reach()),
        (torch.float32, Reach(draft_dtype=torch.bfloat16, token_dtype=torch.int32)),
        (torch.bfloat16, Reach(draft_dtype=torch.float32)),
    ]
    calls = [call for dtype, reach in reaches for call in trial_calls(300, dtype, CPU, True, reach)]
    assert launches(calls, False) == launches(calls, True)


def test_a_server_compiles_only_what_it_can_reach():
    def kernels(**reach):
        calls = trial_calls(300, torch.bfloat16, CPU, reach=Reach(**reach))
        return {name.removesuffix("_kernel") for name, *_ in launches(calls, False)}

    plain = kernels(sampled_drafts=False, grammar_masks=False)
    assert plain == {"scan", "filter", "search", "pick", "finish"}
    assert kernels(method="coupled") - plain == {"mask"}
    assert kernels() - plain == {"mask", "residual", "recovered_tokens"}
