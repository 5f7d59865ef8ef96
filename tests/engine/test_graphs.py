"""Captured graphs, replayed on padded batches, give the tokens of eager mode."""

from collections import Counter

import pytest
import torch

from ascend_spec import emulator
from tests.support import probes, steering
from tests.support.engine import Engine, speculating, with_graphs
from tests.support.features import runs
from tests.support.host import IS_V1, on_v1

pytestmark = pytest.mark.extended

# The batch shrinks from 4 requests to 1, so most steps are padded to the one captured size.
PROMPTS = ["abc", "ponm", "dd", "hello"]
PARAMS = [
    {"seed": 1, "max_tokens": 24},
    {"seed": 2, "max_tokens": 12, "temperature": 0.7, "top_k": 4, "top_p": 0.9},
    {"temperature": 0, "max_tokens": 7},
    {"seed": 3, "max_tokens": 4, "min_p": 0.1},
]

NAN_WATCH = {"sum.dim_IntList": 2, "add_.Tensor": 2}  # For two drafts.
OWN_DRAFT_KV = {"add.Tensor": 1, "clamp_.default": 1}  # The patch stale_draft_kv_v2.


def run(method, eager_drafter=False, **args):
    settings = {"draft_sample_method": "probabilistic", "enforce_eager": eager_drafter}
    with Engine(**speculating(method, 2, **settings), max_num_seqs=4, **args) as engine:
        engine.on_workers(probes.replays)
        tokens = engine.tokens(PROMPTS, PARAMS)
        (replays,) = engine.on_workers(probes.replays)
        return tokens, engine.acceptance(), replays


@pytest.fixture(scope="module")
def eager():
    tokens, acceptance, replays = run("eagle3")
    assert not replays
    assert acceptance[1] > 0
    return tokens, acceptance


@pytest.mark.parametrize(
    "mode", [pytest.param("PIECEWISE", marks=runs("piecewise graphs")), "FULL_DECODE_ONLY"]
)
def test_tokens_and_acceptance_equal_eager_modes(eager, mode):
    *with_captured_drafter, all_replays = run("eagle3", **with_graphs(mode, [12]))
    *with_eager_drafter, target_replays = run("eagle3", True, **with_graphs(mode, [12]))
    assert tuple(with_captured_drafter) == tuple(with_eager_drafter) == eager
    assert all_replays > target_replays > 5


def record_replays(worker):
    """Notes the operators and kernels of each graph that is replayed."""

    def note(graph):
        tasks = (getattr(task, "function", None) for task in graph.recorded)
        worker.replayed.append(Counter(getattr(task, "__name__", "") for task in tasks if task))

    worker.replayed = []
    probes.before(torch.npu.NPUGraph, "replay", note)


@pytest.mark.skipif(not emulator.is_active(), reason="reads the emulator's graphs")
def test_greedy_traffic_replays_what_the_stock_drafter_does_and_the_nan_watch(oracle):
    def first_step(engine, **params):
        engine.on_workers(lambda worker: worker.replayed.clear())
        tokens = engine.tokens(PROMPTS, max_tokens=12, ignore_eos=True, **params)
        (replayed,) = engine.on_workers(probes.recorded, "replayed")
        return tokens, sum(replayed[: 2 if IS_V1 else 3], Counter())  # The target's are the same.

    args = speculating("mtp", 2) | with_graphs("FULL_DECODE_ONLY", [12]) | {"max_num_seqs": 4}
    with Engine(**args, env={"ASCEND_SPEC": "0"}) as engine:
        engine.on_workers(record_replays)
        _, stock = first_step(engine, temperature=0)
    with Engine(**args) as engine:
        engine.on_workers(record_replays)
        runs = [first_step(engine, temperature=0), first_step(engine, top_k=4)]
        runs.append(first_step(engine, temperature=0))
    (tokens, greedy), (_, sampled), again = runs
    assert tokens == [oracle.greedy(prompt, 12) for prompt in PROMPTS]
    assert again == (tokens, greedy)
    assert greedy - stock == NAN_WATCH | ({} if IS_V1 else OWN_DRAFT_KV)
    assert (sampled - stock).total() > 100


@pytest.mark.extended
@pytest.mark.skipif(not emulator.is_active(), reason="reads the emulator's graphs")
def test_a_step_without_drafts_replays_the_drafter_without_its_lm_head(oracle):
    args = speculating("mtp", 1) | with_graphs("FULL_DECODE_ONLY", [4, 8]) | {"max_num_seqs": 4}
    with Engine(**args, options={"draft_len_schedule": "auto"}) as engine:
        engine.on_workers(record_replays)
        heads = []
        for length in (1, 0, 1):
            engine.call(steering.force, [(length, False)])
            assert engine.tokens(["abc"], temperature=0) == [oracle.greedy("abc")]
            (replayed,) = engine.on_workers(probes.recorded, "replayed")
            products = (n for name, n in replayed[-1].items() if name.startswith(("mm", "linear")))
            heads.append(sum(products))
    assert heads[0] == heads[1] + 1 == heads[2]


@on_v1
def test_a_stale_input_would_be_caught(eager):
    with Engine(
        **speculating("eagle3", 2, draft_sample_method="probabilistic"),
        **with_graphs("FULL_DECODE_ONLY", [12]),
        max_num_seqs=4,
    ) as engine:
        engine.on_workers(probes.move_the_draft_seeds)
        assert engine.tokens(PROMPTS, PARAMS) != eager[0]
