"""Captured graphs, replayed on padded batches, give the tokens of eager mode."""

import pytest

from tests.support import probes
from tests.support.engine import Engine, speculating, with_graphs
from tests.support.host import on_v1

pytestmark = pytest.mark.extended

# The batch shrinks from 4 requests to 1, so most steps are padded to the one captured size.
PROMPTS = ["abc", "ponm", "dd", "hello"]
PARAMS = [
    {"seed": 1, "max_tokens": 24},
    {"seed": 2, "max_tokens": 12, "temperature": 0.7, "top_k": 4, "top_p": 0.9},
    {"temperature": 0, "max_tokens": 7},
    {"seed": 3, "max_tokens": 4, "min_p": 0.1},
]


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


@pytest.mark.parametrize("mode", ["PIECEWISE", "FULL_DECODE_ONLY"])
def test_tokens_and_acceptance_equal_eager_modes(eager, mode):
    *with_captured_drafter, all_replays = run("eagle3", **with_graphs(mode, [12]))
    *with_eager_drafter, target_replays = run("eagle3", True, **with_graphs(mode, [12]))
    assert tuple(with_captured_drafter) == tuple(with_eager_drafter) == eager
    assert all_replays > target_replays > 5


@on_v1
def test_a_stale_input_would_be_caught(eager):
    with Engine(
        **speculating("eagle3", 2, draft_sample_method="probabilistic"),
        **with_graphs("FULL_DECODE_ONLY", [12]),
        max_num_seqs=4,
    ) as engine:
        engine.on_workers(probes.move_the_draft_seeds)
        assert engine.tokens(PROMPTS, PARAMS) != eager[0]
