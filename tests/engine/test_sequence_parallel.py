"""At TP=2 with FlashComm1, sequence parallelism changes none of the drafter's tokens."""

import re
import sys

import pytest

from tests.support import probes
from tests.support.engine import Engine, speculating, with_graphs
from tests.support.host import SLICES_FOR_THE_DRAFTER, with_our_sp

# A dense target itself slices only steps of more than 1,000 tokens.
PROMPTS = ["abc", "hello", "ponm" * 3 + "a"]
LONG_PROMPT = "ponm" * 260 + "a"
TP2 = {
    "tensor_parallel_size": 2,
    "additional_config": {"enable_flashcomm1": SLICES_FOR_THE_DRAFTER},
    "max_model_len": 2048,
    "max_num_batched_tokens": 2048,
}


def run(method, drafter_sp, **args):
    with Engine(
        **speculating(method, draft_sample_method="probabilistic"),
        options={"drafter_sp": drafter_sp},
        **TP2,
        **args,
    ) as engine:
        engine.on_workers(probes.record_drafts)
        engine.on_workers(probes.record_drafter_rows)
        params = [{"temperature": 0}, {"seed": 2, "max_tokens": 9}, {"seed": 3, "max_tokens": 15}]
        tokens = engine.tokens(PROMPTS, params) + engine.tokens([LONG_PROMPT], temperature=0)
        drafts = engine.on_workers(probes.recorded, "drafts")[0]
        rows, acceptance = (
            engine.on_workers(probes.recorded, "drafter_rows")[0],
            engine.acceptance(),
        )
        engine.generate(PROMPTS, max_tokens=9)  # Without seeds, on which the ranks must agree.
        first, second = engine.on_workers(probes.recorded, "drafts")
        assert first == second, "the ranks drafted different tokens"
        return tokens, drafts, acceptance, rows


@with_our_sp
@pytest.mark.parametrize("method", ["eagle3", "mtp"])
def test_drafts_equal_those_without_it(oracle, method):
    *sliced, sliced_rows = run(method, "on")
    *whole, whole_rows = run(method, "auto")
    assert sliced == whole
    tokens, _, acceptance = sliced
    assert [tokens[0], tokens[3]] == [oracle.greedy(PROMPTS[0]), oracle.greedy(LONG_PROMPT)]
    assert acceptance[0] > 0.5

    assert all(rows == tokens for tokens, rows in whole_rows)
    assert all(rows == -(-tokens // 2) for tokens, rows in sliced_rows)
    assert any(tokens % 2 for tokens, _ in sliced_rows)


@with_our_sp
@pytest.mark.extended
def test_a_dense_drafter_under_it_gets_no_graphs(oracle):
    def captured(worker):
        runner = worker.model_runner
        wrappers = runner.model, runner.drafter._runnable
        return [len(getattr(each, "concrete_aclgraph_entries", ())) for each in wrappers]

    args = speculating("eagle3") | TP2 | with_graphs("FULL_DECODE_ONLY", [4])
    for drafter_sp, of_the_drafter in (("on", 0), ("auto", 1)):
        with Engine(**args, options={"drafter_sp": drafter_sp}) as engine:
            assert engine.on_workers(captured) == [[1, of_the_drafter]] * 2
            assert engine.tokens(["abc"], temperature=0) == [oracle.greedy("abc")]


@pytest.mark.by_release
@pytest.mark.skipif(SLICES_FOR_THE_DRAFTER, reason="the plugin splits for them")
@pytest.mark.extended
@pytest.mark.parametrize("method", ["eagle3", "mtp"])
def test_the_drafters_of_later_releases_are_left_to_split_for_themselves(oracle, method):
    tokens, _, acceptance, rows = run(method, "auto")
    assert tokens[0] == oracle.greedy(PROMPTS[0])
    assert acceptance[0] > 0.5
    assert all(count == tokens for tokens, count in rows)


@pytest.mark.extended
def test_spawned_workers_find_the_plugin_and_import_their_own_part_alone(oracle):
    spawning = {"VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
    with Engine(
        **speculating("draft_model"),
        options={"drafter_sp": "on" if SLICES_FOR_THE_DRAFTER else "auto"},
        env=spawning,
        **TP2,
    ) as engine:
        for parts in engine.on_workers(probes.worker_parts):
            assert len(parts) >= 4
        for modules in engine.on_workers(lambda worker: [*sys.modules]):
            assert not [
                name
                for name in modules
                if re.match(r"ascend_spec.hosts.(scheduler|frontend)", name)
            ]
        assert engine.tokens(PROMPTS, temperature=0) == [
            oracle.greedy(prompt) for prompt in PROMPTS
        ]
        assert engine.acceptance()[0] > 0.5
