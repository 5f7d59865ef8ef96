"""At TP=2 with each rank sampling its share of the batch, replies are those of one rank."""

import pytest

from tests.checkpoints import POISON, checkpoint
from tests.support import probes, traffic
from tests.support.engine import Engine, speculating, with_graphs
from tests.support.features import runs
from tests.support.host import IS_V1
from tests.support.shapes import InProcess, assert_promises, drafting, model_args

SAMPLED = {"top_k": 8, "max_tokens": 10}
REQUESTS = [
    ("abc", {"temperature": 0, "logprobs": 2, "max_tokens": 14}),
    ("hello", {**SAMPLED, "seed": 1, "top_p": 0.9, "logprobs": 1}),
    ("dd", {**SAMPLED, "seed": 2, "frequency_penalty": 1.5, "prompt_logprobs": 1}),
    (f"ab{POISON}c", {"temperature": 0}),
    ("p", {"seed": 3, "regex": "[a-d]{4}e[f-p]{3}"}),
    ("ponm", {**SAMPLED, "seed": 4, "logit_bias": {ord("a"): 2.0}, "logprob_token_ids": [97, 98]}),
]


def sharded(**options):
    if IS_V1:
        return {"tensor_parallel_size": 2, "options": {**options, "sharded_sampling": True}}
    return {"tensor_parallel_size": 2, "options": options, "enable_batch_sharded_sampling": True}


def record_batch_sizes(worker):
    worker.sizes = []
    backend = probes.verifier_of(worker).backend
    probes.before(backend, "verify", lambda *args, **_: worker.sizes.append(len(args[3])))


@pytest.mark.extended
@pytest.mark.parametrize("rule", ["block", "standard"])
@runs("sharded sampling")
def test_replies_equal_those_of_one_rank(rule):
    args = speculating("eagle3", draft_sample_method="probabilistic")
    args["model"], arrivals = checkpoint("poisoned"), [0, 0, 0, 1, 1, 2]
    with Engine(**args, options={"verification": rule}) as engine:
        expected = engine.call(traffic.run, REQUESTS, arrivals)
    assert [reply.finish_reason for reply in expected].count("error") == 1
    with Engine(**args, **sharded(verification=rule)) as engine:
        assert f"rule: {rule}; sharded" in engine.log
        assert engine.call(traffic.run, REQUESTS, arrivals) == expected
        engine.on_workers(record_batch_sizes)
        engine.generate(["abc"] * 4, max_tokens=1)
        assert [max(sizes) for sizes in engine.on_workers(probes.recorded, "sizes")] == [2, 2]


@pytest.mark.extended
def test_deepseek_under_expert_parallelism_and_full_graphs():
    config = drafting("mtp")
    args = model_args("deepseek") | config | with_graphs("FULL_DECODE_ONLY", [4, 8, 16])
    with Engine(**args, **sharded(verification="coupled"), enable_expert_parallel=True) as engine:
        assert_promises(InProcess(engine), "deepseek", "coupled")
