"""The work of a step, in counts that do not depend on a device."""

import pytest
import torch

from ascend_spec.ops.torch_backend import TorchBackend
from ascend_spec.ops.triton_backend import TritonBackend
from ascend_spec.tools.bench import run
from ascend_spec.tools.bench.counting import count_work
from ascend_spec.trial.workloads import CASES, make_workload
from tests.support.device import ACCELERATOR

CPU = torch.device("cpu")


def work_of(case, backend, vocab):
    """Returns the counts of one request's second step at K=3, and the size of its logits."""
    work = make_workload(CASES[case], 1, 3, vocab, torch.bfloat16, CPU)
    step = run._step(work, backend)
    step()
    return count_work(step), work.logits.nbytes


@pytest.mark.parametrize("case", ["drafting", "unfiltered-drafting"])
def test_the_torch_back_ends_operators_in_a_step_with_sampled_drafts(case):
    assert work_of(case, TorchBackend(), 2048)[0].launches <= 250


def test_the_torch_back_ends_memory_under_top_p():
    work, size = work_of("top-p", TorchBackend(), 151_936)
    assert size < work.bytes_loaded <= 14 * size
    assert work.peak_temporary_bytes <= 3 * size


@pytest.mark.skipif(bool(ACCELERATOR), reason="needs Triton's interpreter")
def test_the_kernels_launches_in_a_step_with_sampled_drafts():
    # Host 0.35 takes 30, and the plugin's adapter for it adds 4 to these.
    assert 12 < work_of("drafting", TritonBackend(CPU), 300)[0].launches <= 26
