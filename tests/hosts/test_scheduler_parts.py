"""The parts behind the scheduler's mixin."""

import re
from types import SimpleNamespace

import pytest
import torch
from vllm import SamplingParams
from vllm.multimodal.inputs import PlaceholderRange
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.request import Request, RequestStatus

from ascend_spec.hosts.attach.summary import summary_of
from ascend_spec.hosts.messages import FrontendReport, OutputWithReport, StepReport, step_config_of
from ascend_spec.hosts.scheduler.contexts import ContextSlots, context_of
from ascend_spec.hosts.scheduler.draft_controller import DraftController
from ascend_spec.hosts.scheduler.faults import FaultHandler
from ascend_spec.hosts.scheduler.outbox import Outbox
from ascend_spec.hosts.scheduler.quarantine import Quarantine
from ascend_spec.hosts.scheduler.seeds import PreemptionReplayer
from ascend_spec.hosts.scheduler.traffic_tally import TrafficTally
from ascend_spec.ops.interface import MAX_RING_SIZE, Fault
from ascend_spec.policy.choice import Choice
from ascend_spec.policy.draft_mode import DraftMode
from ascend_spec.policy.schedule import DraftLenSchedule, Shape
from tests.support.outputs import runner_output


def step_of(**scheduled):
    step = SchedulerOutput.make_empty()
    step.num_scheduled_tokens = scheduled
    return step


def output_of(report=None, **tokens):
    output = runner_output(**tokens)
    return OutputWithReport(output, report) if report else output


def request_of(name, *output, **params):
    request = Request(name, [1, 2], SamplingParams(**params), None)
    request.append_output_token_ids([*output])
    return request


def test_the_controller_follows_a_schedule_from_before_the_first_step(plan_with):
    plan = plan_with(schedule=DraftLenSchedule(((1, 2), (2, 1))), lengths=(0, 1, 2))
    controller = DraftController(plan, num_spec_tokens=3)
    assert controller.status()["draft_len"] == 2
    steps = [step_of(a=1), step_of(a=1, b=1), step_of(a=1, b=1, c=1)]
    assert [controller.configure(step) for step in steps] == [2, 1, 0]
    assert [step_config_of(step).sampled_drafts for step in steps] == [True, True, False]


def test_the_controller_orders_the_ranks_length_and_proposes_its_own(plan_with):
    controller = DraftController(plan_with(ranks_share_a_length=True), num_spec_tokens=3)
    controller.force_drafts(Choice(2, True), "block")
    controller.configure(first := step_of(a=1))
    controller.observe(first, output_of(StepReport(agreed=Shape(3, 1)), a=[5]))
    controller.configure(second := step_of(a=1))
    config = step_config_of(second)
    assert (config.shape, config.proposed, config.rule) == (Shape(3, 1), Shape(2, 2), "block")
    assert [controller.status()[name] for name in ("draft_len", "lookup_drafts")] == [3, 2]


@pytest.mark.parametrize(
    ("changes", "keeps"),
    [
        ({}, True),
        ({"requested_rule": "coupled"}, False),
        ({"draft_mode": DraftMode.ADAPTIVE}, False),
    ],
)
def test_a_preempted_seeded_request_gets_its_last_token_again_unseen(plan_with, changes, keeps):
    keeper, request = PreemptionReplayer(plan_with(**changes), 1), request_of("a", 7, 8, seed=1)
    request.status = RequestStatus.PREEMPTED
    keeper.take_back_if_preempted(request)
    request.num_computed_tokens = request.num_tokens
    keeper.give_tokens_again(step := step_of(a=request.num_tokens), {"a": request})
    keeper.note_repeats(step, output_of(a=[8]))
    assert list(request.output_token_ids) == ([7] if keeps else [7, 8])
    assert step_config_of(step).given_tokens == ({"a": 8} if keeps else {})
    assert keeper.before_output(request) == keeps


def test_a_nan_request_ends_alone_and_its_block_stays_taken_until_it_is_wiped():
    pool = BlockPool(num_gpu_blocks=4, enable_caching=True, hash_block_size=16)
    blocks, finished = pool.get_new_blocks(1), []

    def finish_requests(request_id, status):
        finished.append(request_id)
        pool.free_blocks(blocks)

    held = SimpleNamespace(blocks=[blocks])
    manager = SimpleNamespace(block_pool=pool, get_blocks=lambda request_id: held)
    quarantine = Quarantine(manager, device_has_nan=True)
    requests = {name: request_of(name) for name in ("healthy", "failed", "prefilling")}
    scheduler = SimpleNamespace(requests=requests, finish_requests=finish_requests)
    handler = FaultHandler(scheduler, quarantine, outbox := Outbox(), "fail_request")

    report = StepReport(faults={"failed": Fault.NAN, "prefilling": Fault.NAN})
    handler.fail_reported(output_of(report, healthy=[5], failed=[0], prefilling=[]))
    outbox.deliver_with(outputs := {})
    (error,) = outputs[0].outputs
    assert (finished, error.finish_reason) == (["failed"], FinishReason.ERROR)
    assert FrontendReport.take_from(error).fault == Fault.NAN

    quarantine.before_step(step := step_of(), is_awake=True)
    assert (step_config_of(step).blocks_to_wipe, blocks[0].ref_cnt) == ([blocks[0].block_id], 1)
    quarantine.after_step(step)
    assert blocks[0].ref_cnt == 0


def test_a_block_that_a_scheduler_frees_by_itself_is_zeroed_for_its_next_owner():
    """The recompute scheduler of 0.23 evicts so, without a preemption."""
    pool = BlockPool(num_gpu_blocks=2, enable_caching=True, hash_block_size=16)
    held = SimpleNamespace(blocks=[blocks := pool.get_new_blocks(1)])
    manager = SimpleNamespace(block_pool=pool, get_blocks=lambda request_id: held)
    quarantine = Quarantine(manager, device_has_nan=True)
    quarantine.before_step(step_of(evicted=1), is_awake=True)
    quarantine.free(lambda request: pool.free_blocks(blocks), request_of("evicted"))
    quarantine.allocate_slots(lambda request: held, request_of("next"))
    quarantine.before_step(step := step_of(next=1), is_awake=True)
    assert step_config_of(step).blocks_to_wipe == [blocks[0].block_id]


def test_a_connector_gets_no_block_while_a_free_one_may_hold_nan():
    """It may receive KV into the block before the workers zero it."""
    pool = BlockPool(num_gpu_blocks=4, enable_caching=True, hash_block_size=16)
    held = SimpleNamespace(blocks=[pool.get_new_blocks(1)])
    quarantine = Quarantine(SimpleNamespace(block_pool=pool, get_blocks=lambda _: held), True)

    def load():
        allocate = lambda *_, **__: SimpleNamespace(blocks=[])  # noqa: E731
        return quarantine.allocate_slots(allocate, request_of("b"), num_external_computed_tokens=9)

    quarantine.before_step(first := step_of(a=1), is_awake=True)
    assert load()
    quarantine.watch("a", hold=False)
    quarantine.before_step(second := step_of(), is_awake=True)
    quarantine.after_step(first)
    assert load() is None
    quarantine.after_step(second)
    assert load()


def test_news_waits_for_an_output_to_carry_it_and_is_sent_once(plan_with):
    def delivered():
        carrier = EngineCoreOutput("a", [5], trace_headers={"theirs": "kept"})
        outbox.deliver_with({0: EngineCoreOutputs(outputs=[carrier])})
        report = FrontendReport.take_from(carrier)
        assert carrier.trace_headers == {"theirs": "kept"}
        return report

    outbox, status = Outbox(), DraftController(plan_with(), num_spec_tokens=3).status()
    outbox.show(status)
    outbox.count_nan_drafts(2)
    outbox.deliver_with({})
    assert [delivered(), delivered()] == [FrontendReport(nan_drafts=2, status=status), None]


@pytest.mark.parametrize(
    ("changes", "values"),
    [
        ({"lengths": (0, 1, 2), "auto_length": True}, {"K": "0 2"}),
        ({"lengths": (1, 2)}, {"K": "1 2"}),
        ({"requested_rule": "block"}, {"rule": "block"}),
        ({"backend": "triton"}, {"back end": "triton"}),
        (
            {"draft_mode": DraftMode.ARGMAX, "argmax_because": "x"},
            {"drafts": "x", "rule": "coupled"},
        ),
        ({"serves_sampling": False}, {"drafts": "host", "rule": "host", "back end": "host"}),
        ({"patches": ("a", "b")}, {"patches": "a b"}),
    ],
)
def test_a_change_of_plan_shows_in_its_own_lines_of_the_summary(plan_with, changes, values):
    def words_by_line(plan):
        lines = (line.strip().partition(": ") for line in summary_of(plan, config).splitlines())
        return {name: set(re.findall(r"\w+", text)) for name, _, text in lines}

    speculative = SimpleNamespace(method="mtp", num_speculative_tokens_per_batch_size=None)
    config = SimpleNamespace(speculative_config=speculative, num_speculative_tokens=3)
    before, after = words_by_line(plan_with()), words_by_line(plan_with(**changes))
    assert {name for name in after if after[name] != before[name]} == set(values)
    assert all(set(words.split()) <= after[name] - before[name] for name, words in values.items())


def decoding(name, **params):
    request = request_of(name, **params)
    request.status, request.is_prefill_chunk = RequestStatus.RUNNING, False
    return request


def test_a_context_is_sent_once_into_a_slot_that_no_live_request_has(plan_with):
    contexts, requests = (
        ContextSlots(plan_with(lookup_drafts=2), 2),
        {n: decoding(n) for n in "abc"},
    )
    requests["b"].is_prefill_chunk = True
    first = contexts.order_for(step_of(a=2, b=1), requests, False)
    assert (first.slots, first.new_contexts[0].tolist()) == ({"a": 0}, [1, 2])
    requests["b"].is_prefill_chunk = False
    assert [*contexts.order_for(step_of(a=1, b=1), requests, False).new_contexts] == [1]
    assert not contexts.order_for(step_of(b=1), requests, False).new_contexts
    assert [*contexts.order_for(step_of(b=2), requests, False).new_contexts] == [1]  # Recomputed.
    requests["b"].status = RequestStatus.PREEMPTED
    last = contexts.order_for(step_of(c=2), requests, False)
    assert (last.slots, [*last.new_contexts]) == ({"a": 0, "c": 1}, [1])


@pytest.mark.parametrize(
    ("changes", "replaceable"),
    [
        ({"draft_mode": DraftMode.ADAPTIVE}, {"greedy", "sampled", "seeded"}),
        ({"draft_mode": DraftMode.ADAPTIVE, "is_offline": True}, {"greedy", "seeded"}),
        ({}, {"greedy", "sampled"}),
        ({"is_offline": True}, {"greedy"}),
        ({"is_offline": True, "requested_rule": "coupled"}, {"greedy", "sampled", "seeded"}),
    ],
)
def test_a_rescue_spares_the_texts_that_must_repeat(plan_with, changes, replaceable):
    kinds = {"greedy": {"temperature": 0}, "sampled": {}, "seeded": {"seed": 1}}
    requests = {name: decoding(name, **params) for name, params in kinds.items()}
    step = step_of(**dict.fromkeys(kinds, 1))
    assert (
        ContextSlots(plan_with(**changes), 4).order_for(step, requests, True).replaceable
        == replaceable
    )


def test_images_and_embeddings_are_no_tokens_of_a_context():
    request = Request("a", [1, 9, 9, 2, 3], SamplingParams(), None)
    request.append_output_token_ids([4])
    request.mm_features = [SimpleNamespace(mm_position=PlaceholderRange(offset=1, length=2))]
    assert context_of(request).tolist() == [1, -1, -1, 2, 3, 4]
    request.prompt_is_token_ids = [True, True, True, False, True]
    assert context_of(request).tolist() == [1, -1, -1, -1, 3, 4]
    request = Request("b", None, SamplingParams(), None, prompt_embeds=torch.zeros(2, 4))
    request.append_output_token_ids([4])
    assert context_of(request).tolist() == [-1, -1, 4]


def test_a_long_context_is_cut_to_its_end():
    request = Request("a", list(range(MAX_RING_SIZE + 5)), SamplingParams(), None)
    places = PlaceholderRange(offset=0, length=2), PlaceholderRange(offset=4, length=2)
    request.mm_features = [SimpleNamespace(mm_position=place) for place in places]
    assert context_of(request).tolist() == [-1, *range(6, MAX_RING_SIZE + 5)]


def test_the_tally_tells_the_drafters_tokens_from_those_looked_up():
    step, tally = step_of(a=6, b=6, c=6), TrafficTally()
    step.scheduled_spec_decode_tokens = dict.fromkeys("abc", [0] * 5)
    output = output_of(StepReport(replaced={"c"}), a=[1] * 5, b=[1] * 2, c=[1] * 4)
    tally.count(step, output, {name: decoding(name) for name in "abc"}, Shape(5, 2))
    assert tally.take(at_once=True)[1] == [("drafter", 4, 3), ("lookup", 11, 5)]
