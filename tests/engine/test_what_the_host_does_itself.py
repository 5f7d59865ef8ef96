"""Where a release of the V1 runner does a thing itself, its option keeps its meaning."""

import pytest

from ascend_spec.hosts import traits
from ascend_spec.hosts.releases import Releases
from tests.checkpoints import checkpoint
from tests.engine.test_schedule import DRAFT_LEN, arrivals, come_and_go
from tests.support import probes, shapes
from tests.support.engine import Engine, speculating, thinking_between
from tests.support.host import SLICES_FOR_THE_DRAFTER, on_v1, only_with

pytestmark = on_v1

SAMPLED = {"draft_sample_method": "probabilistic"}
ENTROPY = {"rejection_sampler_config": {"enable_entropy_verify": True}}
STOCK = {"ASCEND_SPEC": "0"}
BY_BATCH = {"num_speculative_tokens_per_batch_size": [(n, n, k) for n, k in DRAFT_LEN.items()]}


def count_the_hosts_draws(worker):
    from vllm.v1.spec_decode import llm_base_proposer

    worker.draws = []
    probes.before(
        llm_base_proposer, "compute_probs_and_sample_next_token", lambda *_: worker.draws.append(1)
    )


@only_with(traits.SAMPLES_DRAFTS)
@pytest.mark.parametrize("host_samples", [False, True], ids=["our sampler", "the host's"])
def test_drafts_are_sampled_once_by_the_sampler_that_verifies(host_samples):
    """The target drafts for itself, so sampled drafts are all accepted, and argmax ones are not."""
    args = speculating("draft_model", model=checkpoint("target"), **SAMPLED)
    with Engine(**args, additional_config=ENTROPY if host_samples else {}) as engine:
        engine.on_workers(count_the_hosts_draws)
        engine.generate(["abc"] * 4)
        assert engine.acceptance()[0] > 0.95
        assert any(engine.on_workers(probes.recorded, "draws")) == host_samples
        assert "has no effect" not in engine.log


@only_with(traits.HAS_LENGTH_BY_BATCH_SIZE)
@pytest.mark.parametrize("asynchronous", [False, True], ids=["sync", "async"])
def test_the_hosts_length_by_batch_size_gives_the_stock_hosts_steps(oracle, asynchronous):
    def run(env):
        args = speculating("eagle3", **BY_BATCH)
        with Engine(**args, async_scheduling=asynchronous, env=env) as engine:
            engine.on_workers(probes.record_steps)
            outputs = engine.call(come_and_go, arrivals())
            (steps,) = engine.on_workers(probes.recorded, "steps")
        work = {(len(step["rows"]), step["drafter_passes"]) for step in steps}
        return [output.token_ids for output in outputs], work, {s["rows"][0] for s in steps}

    tokens, *work = run({})
    assert tokens == [
        oracle.greedy(text, given["max_tokens"]) for text, given in arrivals().values()
    ]
    assert work == [*run(STOCK)[1:]]


@only_with(traits.HAS_LENGTH_BY_BATCH_SIZE)
def test_sampled_drafts_stay_exact_under_the_hosts_length():
    args = shapes.model_args("deepseek") | shapes.drafting("mtp", **BY_BATCH)
    with Engine(**args, options={"verification": "coupled"}) as engine:
        replies = shapes.seeded(shapes.InProcess(engine))
    shapes.assert_same(replies, shapes.without_speculation("deepseek")[1], "deepseek")


@only_with(traits.PADS_NEW_REQUESTS)
def test_a_request_that_joins_with_one_token_is_padded_to_the_steps_length(oracle):
    joining = {0: ("abc", {"temperature": 0}), 3: ("p", {"temperature": 0})}
    with Engine(**speculating("eagle3"), options={"draft_len_schedule": {"32": 1}}) as engine:
        engine.on_workers(probes.record_steps)
        outputs = engine.call(come_and_go, joining)
        (steps,) = engine.on_workers(probes.recorded, "steps")
    assert [output.token_ids for output in outputs] == [oracle.greedy("abc"), oracle.greedy("p")]
    assert next(step["rows"] for step in steps if len(step["rows"]) == 2) == [2, 2]


@pytest.mark.skipif(SLICES_FOR_THE_DRAFTER, reason="the option works")
def test_a_command_with_drafter_sp_still_starts(oracle):
    with Engine(**speculating("eagle3"), options={"drafter_sp": "on"}) as engine:
        assert 'drafter_sp="on" has no effect' in engine.log
        assert engine.tokens(["abc"], temperature=0) == [oracle.greedy("abc")]


@only_with(Releases(27))
@pytest.mark.parametrize("asynchronous", [False, True], ids=["sync", "async"])
def test_thinking_ends_where_it_does_on_the_stock_host_without_speculation(asynchronous):
    budgets = [{"thinking_token_budget": budget} for budget in range(1, 9)] + [{}]

    def texts(**args):
        marks = thinking_between("z", "XY")
        with Engine(**args, reasoning_config=marks, async_scheduling=asynchronous) as engine:
            outputs = engine.generate(["abz"] * len(budgets), budgets, temperature=0)
            return [output.text for output in outputs]

    expected = texts()
    assert [text.find("XY") for text in expected] == [*range(1, 9), -1]
    assert texts(**speculating("eagle3")) == expected
