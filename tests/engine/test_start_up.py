"""What the plugin takes over, leaves alone and refuses, in a real engine."""

import pytest

from ascend_spec.hosts.traits import Trait
from tests.support import probes
from tests.support.engine import Engine, EngineError, speculating
from tests.support.host import IS_V1, extended_on_v2, on_v2, only_with


def plugin_classes(engine):
    (names,) = engine.on_workers(probes.class_names)
    scheduler = engine.call(
        lambda llm: type(llm.llm_engine.engine_core.engine_core.scheduler).__module__
    )
    return [name for name in [*names, scheduler] if name.startswith("ascend_spec.")]


def refuses_min_p(engine):
    try:
        engine.generate(["abc"], min_p=0.1, max_tokens=1)
    except EngineError as error:
        return "not yet supported" in str(error)
    return False


def test_the_off_switch_leaves_the_stock_host():
    with Engine(**speculating("eagle3"), options={"bad": 1}, env={"ASCEND_SPEC": "0"}) as engine:
        assert not plugin_classes(engine)
        assert "ascend_spec is off" in engine.log
        assert refuses_min_p(engine) == IS_V1


def test_an_engine_that_does_not_speculate_is_untouched():
    with Engine() as engine:
        assert not plugin_classes(engine)
        assert "proposer=" not in engine.log
        assert "checkpoint shards" in engine.log


@extended_on_v2
def test_the_users_worker_is_extended():
    with Engine(**speculating("ngram"), worker_cls="tests.support.workers.OwnWorker") as engine:
        assert plugin_classes(engine)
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
            only_with(Trait(23, 29)),
            additional_config={"enable_reduce_sample": True},
        ),
        delegated("enable_trace_replay", EXTENDED, on_v2, enable_trace_replay=True),
    ],
)
def test_a_feature_of_the_hosts_sampler_keeps_that_sampler(oracle, feature, settings, args):
    with Engine(**speculating("eagle3", **settings), **args) as engine:
        assert f"keeping the host's sampler, because only it does {feature}" in engine.log
        assert not any(".sampler." in name for name in plugin_classes(engine))
        assert engine.tokens(["abc"], temperature=0) == [oracle.greedy("abc")]
        # The V1 runner's sampler would ignore it.
        assert refuses_min_p(engine) == IS_V1


def another_release():
    from ascend_spec.hosts import releases

    releases.version = lambda distribution: "0.31.1"


def without_a_hook():
    from vllm.v1.engine.input_processor import InputProcessor

    stock = InputProcessor.process_inputs
    InputProcessor.process_inputs = lambda self, renamed, *args, **kw: stock(
        self, renamed, *args, **kw
    )


@pytest.mark.parametrize(
    "change", [another_release, pytest.param(without_a_hook, marks=extended_on_v2)]
)
def test_a_host_that_does_not_fit_serves_as_the_stock_one(oracle, change):
    with Engine(**speculating("eagle3"), before=change) as engine:
        assert engine.log.count("ascend_spec is off, and this is the stock host") == 1
        assert not plugin_classes(engine)
        assert engine.tokens(["abc"], temperature=0) == [oracle.greedy("abc")]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"options": {"on_nann": "raise"}}, "unknown option 'on_nann'. Did you mean 'on_nan'?"),
        (
            {"before": another_release, "options": {}},
            r"found vllm-ascend 0\.31\.1 .* set ASCEND_SPEC=0",
        ),
    ],
    ids=["option", "version"],
)
def test_refusals_come_before_the_weights(args, message):
    with pytest.raises(EngineError, match=f"ascend_spec: .*{message}") as refusal:
        Engine(**speculating("eagle3"), **args)
    assert "checkpoint shards" not in str(refusal.value)
