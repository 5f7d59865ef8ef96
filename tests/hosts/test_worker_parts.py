"""The parts behind the runners' mixins."""

import pickle
from types import SimpleNamespace

import pytest
import torch
from vllm.v1.outputs import AsyncModelRunnerOutput

from ascend_spec.hosts.messages import StepReport, report_in
from ascend_spec.hosts.worker.reports import StepReporter
from ascend_spec.hosts.worker.state import SpecState
from ascend_spec.ops.interface import Fault
from ascend_spec.ops.torch_backend import TorchBackend
from ascend_spec.policy.draft_mode import DraftMode
from tests.support.outputs import runner_output

CPU = torch.device("cpu")
OUTPUT = runner_output(a=[5], b=[0])
CONFIG = SimpleNamespace(
    model_config=SimpleNamespace(
        dtype=torch.float32, max_model_len=256, get_vocab_size=lambda: 100
    ),
    cache_config=SimpleNamespace(cache_dtype="fp8"),  # Which spares a model's description.
)


class Promise(AsyncModelRunnerOutput):
    def get_output(self):
        return OUTPUT

    def get_kv_connector_output(self):
        """0.35 demands it."""


def test_nan_counts_against_the_saves_of_its_own_step_and_of_the_next():
    reporter, verdicts = StepReporter(1, CPU, watches_drafter=False), []
    for fault in (Fault.NONE, Fault.NAN, Fault.NONE, Fault.ALL_MASKED):
        reporter.queue(torch.tensor([fault]))
        verdicts.append(reporter.met_nan())
    assert verdicts == [False, True, True, False]


def test_a_report_rides_with_its_own_step_and_only_if_it_has_news():
    reporter = StepReporter(2, CPU, watches_drafter=True)
    reporter.queue(torch.tensor([0, Fault.NAN]))
    promise = reporter.send_with(Promise())
    reporter.queue(torch.tensor([0, 0]))
    assert reporter.send_with(OUTPUT) is OUTPUT
    assert isinstance(promise, Promise)
    sent = pickle.loads(pickle.dumps(promise.get_output()))
    assert (sent.req_ids, report_in(sent)) == (["a", "b"], StepReport({"b": Fault.NAN}, set()))

    reporter.nan_drafts.watch(torch.tensor([[torch.nan], [0.0]]))
    reporter.queue(torch.tensor([0, 0]))
    assert report_in(reporter.send_with(OUTPUT)) == StepReport(nan_draft_rows={0})


@pytest.mark.parametrize(("free", "slots"), [(1 << 30, 8), (60_000, 1), (0, 0)])
def test_the_draft_cache_fits_the_free_memory_or_the_plan_says_argmax(plan_with, free, slots):
    settings = {"max_num_reqs": 8, "device": CPU, "token_dtype": torch.int32}
    state = SpecState(
        plan_with(draft_mode=DraftMode.ADAPTIVE, num_passes=2), TorchBackend(), CONFIG, **settings
    )
    state.sample_drafts_within(free)
    assert (state.draft_sampler.cache.spare_slot if state.draft_sampler else 0) == slots
    assert state.plan.draft_mode is (DraftMode.ADAPTIVE if slots else DraftMode.ARGMAX)


@pytest.mark.parametrize(
    ("lookup_drafts", "free", "rescues"), [(0, 1 << 20, True), (0, 1 << 19, False), (2, 0, True)]
)
def test_contexts_that_nobody_asked_for_need_memory_to_spare(
    plan_with, lookup_drafts, free, rescues
):
    plan = plan_with(lookup_drafts=lookup_drafts, rescues=True)
    settings = {"max_num_reqs": 8, "device": CPU, "token_dtype": torch.int32}
    state = SpecState(plan, TorchBackend(), CONFIG, **settings)
    state.start_lookup(free)
    assert state.plan.rescues == rescues
