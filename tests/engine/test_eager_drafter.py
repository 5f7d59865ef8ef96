"""`enforce_eager` in the speculative config stops the drafter's compile, and not the target's."""

import pytest

from tests.support import probes
from tests.support.engine import Engine, speculating, with_graphs
from tests.support.host import IS_V1, extended_on_v2, on_v1

COMPILED = with_graphs("FULL_AND_PIECEWISE", [4, 8])
WITH_SP = {
    "tensor_parallel_size": 2,
    "additional_config": {"enable_flashcomm1": True},
    "options": {"drafter_sp": "on"},
}


def compiles(worker):
    from vllm.compilation.counter import compilation_counter

    return compilation_counter.num_graphs_seen


def target_config(worker):
    from vllm_ascend import ascend_config

    config = worker.vllm_config
    # From 0.27 the host keeps the source of its own config in a variable.
    source = getattr(ascend_config, "_INIT_VLLM_CONFIG", None)
    sources = [source or ascend_config.get_ascend_config().vllm_config]
    sources += [worker.model_runner.vllm_config, worker.model_runner.drafter.vllm_config]
    shared = all(held is config for held in sources)
    return shared, id(config.compilation_config), repr(config.compilation_config)


def fail_to_load_the_drafter(worker):
    draft = worker.vllm_config.speculative_config.draft_model_config
    draft.hf_config.hidden_size += 4
    try:
        worker.model_runner.drafter._get_model()
    except Exception as error:
        return type(error).__name__
    return None


@pytest.mark.parametrize(
    ("method", "args"),
    [
        pytest.param("draft_model", {}, marks=extended_on_v2),
        pytest.param("mtp", WITH_SP, marks=[on_v1, pytest.mark.extended]),
    ],
    ids=["draft_model", "mtp with SP"],
)
def test_only_the_target_is_compiled(oracle, method, args):
    with Engine(**speculating(method, enforce_eager=True), **COMPILED, **args) as engine:
        engine.on_workers(probes.replays)
        assert engine.tokens(["abc"], temperature=0) == [oracle.greedy("abc")]
        assert set(engine.on_workers(compiles)) == {1}
        assert all(engine.on_workers(probes.replays))
        if IS_V1:
            before = engine.on_workers(target_config)
            assert before[0][0]
            assert "VLLM_COMPILE" in before[0][2]
            assert all(engine.on_workers(fail_to_load_the_drafter))
            assert engine.on_workers(target_config) == before


@pytest.mark.extended
def test_without_it_the_drafter_is_compiled_too(oracle):
    with Engine(**speculating("draft_model"), **COMPILED) as engine:
        assert engine.tokens(["abc"], temperature=0) == [oracle.greedy("abc")]
        assert engine.on_workers(compiles) == [2]
        assert "cannot capture a draft model" in engine.log
