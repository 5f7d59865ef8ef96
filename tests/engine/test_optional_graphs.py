"""A device with room for the stock host's graphs, and no more, still gets a server."""

import pytest

from ascend_spec import emulator
from ascend_spec.emulator.graph_limit import LIMIT
from tests.support import probes, shapes, steering
from tests.support.engine import Engine, speculating, with_graphs
from tests.support.host import IS_V1, extended_on_v2, on_v1, on_v2
from tests.support.rollouts import SLEEPY_WITH_CLEANUP

pytestmark = pytest.mark.skipif(not emulator.is_active(), reason="limits the emulator's graphs")
EXTENDED = pytest.mark.extended
REFUSED = "the device did not capture the graphs for"
# Two sizes, of the target and of the drafter. 0.35 adds four for the drafter's later passes.
REQUIRED = 4 if IS_V1 else 8


def mtp(drafts=2, sizes=(6, 12), **args):
    args |= speculating("mtp", drafts) | with_graphs("FULL_DECODE_ONLY", [*sizes])
    return Engine(**args, max_num_seqs=4)


def graphs_of(worker):
    """How many the device holds, and what a failed capture has left behind."""
    import gc

    from ascend_spec.emulator import graph_limit

    gc.collect()
    return len(graph_limit.captured), graph_limit.left_capturing


def assert_serves_in_graphs(engine, oracle):
    before = engine.on_workers(probes.replays)[0]
    assert engine.tokens(["abc"], temperature=0, max_tokens=9) == [oracle.greedy("abc", 9)]
    assert engine.tokens(["dd"], top_k=1, max_tokens=9) == [oracle.greedy("dd", 9)]
    assert engine.on_workers(probes.replays)[0] > before + 6
    assert engine.metric("spec_decode_num_accepted_tokens") > 0


@EXTENDED
def test_the_stock_host_needs_that_many():
    with mtp(env={"ASCEND_SPEC": "0", LIMIT: str(REQUIRED)}) as engine:
        assert engine.on_workers(graphs_of) == [(REQUIRED, set())]


@pytest.mark.parametrize(
    "spare", [pytest.param(0, marks=EXTENDED), pytest.param(1, marks=extended_on_v2)]
)
def test_second_graphs_that_do_not_fit_cost_only_their_gain(oracle, spare):
    with mtp(env={LIMIT: str(REQUIRED + spare)}) as engine:
        assert engine.log.count(f"{REFUSED} greedy batches") == 1
        assert engine.on_workers(graphs_of) == [(REQUIRED, set())]
        assert_serves_in_graphs(engine, oracle)


@EXTENDED
def test_they_are_kept_where_they_fit(oracle):
    with mtp(env={LIMIT: str(2 * REQUIRED - 2)}) as engine:
        assert REFUSED not in engine.log
        assert engine.on_workers(graphs_of) == [(2 * REQUIRED - 2, set())]
        assert_serves_in_graphs(engine, oracle)


@EXTENDED
def test_all_ranks_give_up_if_one_does(oracle):
    args = {"tensor_parallel_size": 2, "worker_cls": "tests.support.workers.CrampedWorker"}
    with mtp(**args, env={"ROOM_ON_RANK_1": str(REQUIRED)}) as engine:
        assert engine.log.count(REFUSED) == 1
        assert engine.on_workers(graphs_of) == [(REQUIRED, set())] * 2
        assert_serves_in_graphs(engine, oracle)


@on_v1
@EXTENDED
def test_a_length_whose_graphs_do_not_fit_runs_without(oracle):
    options = {"draft_len_schedule": "auto"}
    # K=1 gets its four graphs, and K=0 only one.
    with mtp(options=options, env={LIMIT: str(REQUIRED + 5)}) as engine:
        assert f"{REFUSED} K=0 and below" in engine.log
        assert engine.on_workers(graphs_of) == [(REQUIRED + 4, set())]
        engine.call(steering.force, [(2, True), (1, False), (1, True), (0, False), (0, False)])
        prompts = shapes.PROMPTS[:3]
        assert engine.tokens(prompts, temperature=0) == [*map(oracle.greedy, prompts)]


@EXTENDED
@pytest.mark.parametrize("options", [None, {"draft_len_schedule": {"1": 2, "2": 1}}], ids=str)
def test_a_sleep_that_frees_the_hosts_graphs_frees_ours_whatever_the_last_step(oracle, options):
    with mtp(**SLEEPY_WITH_CLEANUP, options=options) as engine:
        awake = engine.on_workers(graphs_of)
        for last_step in ({"temperature": 0}, {"top_k": 4}):
            engine.generate(["abc"], max_tokens=6, **last_step)
            engine.call(lambda llm: llm.sleep(1))
            assert engine.on_workers(graphs_of) == [(0, set())]
            engine.call(lambda llm: llm.wake_up())
            assert engine.on_workers(graphs_of) == awake
            assert_serves_in_graphs(engine, oracle)


def capture_anew(worker):
    """Does what the host's recovery from a fault does, with a manager of its own."""
    from vllm.config import set_current_vllm_config

    runner = worker.model_runner
    type(worker.sleep_wakeup_manager.acl_graph)(runner.vllm_config, lambda: runner).sleep()
    left = graphs_of(worker)
    with set_current_vllm_config(runner.vllm_config):
        runner.capture_model()
    return left


@on_v2
@EXTENDED
def test_a_recovery_that_frees_the_hosts_graphs_frees_ours(oracle):
    with mtp() as engine:
        engine.generate(["abc"], max_tokens=6, temperature=0)
        assert engine.on_workers(capture_anew) == [(0, set())]
        assert_serves_in_graphs(engine, oracle)
