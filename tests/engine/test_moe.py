"""`drafter_sp="auto"` follows the drafter's architecture, beside a MoE target under FlashComm1."""

import pytest

from ascend_spec.hosts.releases import Releases
from tests.checkpoints import checkpoint
from tests.support import probes
from tests.support.engine import Engine, speculating
from tests.support.host import SLICES_FOR_THE_DRAFTER, on_v1
from tests.support.oracle import Oracle

PROMPTS = ["abc", "hello", "ponm" * 3 + "a"]
WHERE_THE_HOST_STARTS = pytest.mark.skipif(
    Releases(27, 29).holds(), reason="the stock host fails with this pair too"
)


@pytest.fixture(scope="module")
def expected():
    oracle = Oracle("moe_target")
    yield [oracle.greedy(prompt) for prompt in PROMPTS]
    oracle.close()


def run(method, drafter, **args):
    args |= {**speculating(method, model=checkpoint(drafter)), "model": checkpoint("moe_target")}
    with Engine(**args) as engine:
        engine.on_workers(probes.record_drafts)
        tokens = engine.tokens(PROMPTS, temperature=0)
        return tokens, engine.on_workers(probes.recorded, "drafts")[0], engine.log


@on_v1
@pytest.mark.parametrize(
    ("drafter", "slices"),
    [
        pytest.param(("eagle", "eagle"), False, marks=pytest.mark.extended),
        pytest.param(("draft_model", "moe_drafter"), True, marks=WHERE_THE_HOST_STARTS),
    ],
)
def test_drafts_equal_those_of_a_single_rank(expected, drafter, slices):
    parallel = {"tensor_parallel_size": 2, "enable_expert_parallel": True}
    parallel["additional_config"] = {"enable_flashcomm1": True}
    tokens, drafts, log = run(*drafter, **parallel)
    assert ("with sequence parallelism" in log) == (slices and SLICES_FOR_THE_DRAFTER)
    assert tokens == expected
    if SLICES_FOR_THE_DRAFTER or drafter[1] != "moe_drafter":
        assert drafts == run(*drafter)[1]
    else:  # The host's own sequence parallelism changes this drafter's tokens.
        assert drafts[0] == run(*drafter, **parallel, env={"ASCEND_SPEC": "0"})[1][0]
