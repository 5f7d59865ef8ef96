"""What the plugin takes over, leaves alone and refuses, in a real engine."""

import pytest

from ascend_spec.hosts import traits
from ascend_spec.hosts.releases import Releases
from tests.support import probes, steering
from tests.support.engine import Engine, EngineError, speculating, thinking_between
from tests.support.host import IS_V1, extended_on_v2, on_v2, only_with


def plugin_parts(engine):
    def in_the_core_and_the_frontend(llm):
        parts = steering.scheduler_of(llm), llm.llm_engine.output_processor
        return probes.parts_of_the_plugins(*parts)

    return engine.on_workers(probes.worker_parts)[0] + engine.call(in_the_core_and_the_frontend)


def refuses_min_p(engine):
    try:
        engine.generate(["abc"], min_p=0.1, max_tokens=1)
    except EngineError as error:
        return "not yet supported" in str(error)
    return False


def test_the_off_switch_leaves_the_stock_host():
    with Engine(**speculating("eagle3"), options={"bad": 1}, env={"ASCEND_SPEC": "0"}) as engine:
        assert not plugin_parts(engine)
        assert "ascend_spec is off" in engine.log
        assert refuses_min_p(engine) == IS_V1


def test_an_engine_that_does_not_speculate_is_untouched():
    with Engine() as engine:
        assert not plugin_parts(engine)
        assert "ascend_spec 0." not in engine.log
        assert "checkpoint shards" in engine.log


@extended_on_v2
def test_the_users_worker_is_extended():
    with Engine(**speculating("ngram"), worker_cls="tests.support.workers.OwnWorker") as engine:
        assert plugin_parts(engine)
        assert engine.on_workers(lambda worker: worker.own_init_ran) == [True]


def delegated(name, *marks, settings=None, **args):
    return pytest.param(name, settings or {}, args, marks=marks, id=name)


# With no draft accepted, its greedy output is the target's too.
SYNTHETIC = {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 1}
EXTENDED = pytest.mark.extended


@pytest.mark.parametrize(
    ("feature", "settings", "args"),
    [
        delegated(
            "enable_entropy_verify",
            additional_config={"rejection_sampler_config": {"enable_entropy_verify": True}},
        ),
        delegated('rejection_sample_method="synthetic"', EXTENDED, settings=SYNTHETIC),
        delegated(
            "enable_reduce_sample",
            EXTENDED,
            only_with(Releases(23, 29)),
            additional_config={"enable_reduce_sample": True},
        ),
        delegated("enable_trace_replay", EXTENDED, on_v2, enable_trace_replay=True),
    ],
)
def test_a_feature_of_the_hosts_sampler_keeps_that_sampler(oracle, feature, settings, args):
    with Engine(**speculating("eagle3", **settings), **args) as engine:
        assert f"keeping the host's sampler, because only it does {feature}" in engine.log
        assert "back end: the host's" in engine.log
        assert not any(".sampler." in name for name in plugin_parts(engine))
        assert engine.tokens(["abc"], temperature=0) == [oracle.greedy("abc")]
        # The V1 runner's sampler would ignore it.
        assert refuses_min_p(engine) == IS_V1


@EXTENDED
@only_with(traits.IGNORES_THINKING_BUDGETS)
def test_a_thinking_budget_that_the_hosts_sampler_would_ignore_is_refused():
    args = speculating("eagle3", **SYNTHETIC) | {"reasoning_config": thinking_between("z", "X")}
    with Engine(**args) as engine, pytest.raises(EngineError, match="thinking_token_budget needs"):
        engine.generate(["abz"], thinking_token_budget=3)


def test_a_bad_option_is_named_before_the_weights_load():
    message = "ascend_spec: unknown option 'on_nann'. Did you mean 'on_nan'?"
    with pytest.raises(EngineError, match=message) as refusal:
        Engine(**speculating("eagle3"), options={"on_nann": "raise"})
    assert "checkpoint shards" not in str(refusal.value)
