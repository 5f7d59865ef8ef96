"""Where the plugin cannot serve, a server with no option of ours is the stock host, all of it."""

import inspect
import sys
from pkgutil import resolve_name

import openai
import pytest
import requests

from tests.checkpoints import checkpoint
from tests.engine.test_patches import with_32_positions
from tests.engine.test_start_up import plugin_parts, refuses_min_p
from tests.support import shapes
from tests.support.engine import OFF, Engine, EngineError, engine_args, speculating
from tests.support.host import IS_V1, extended_on_v2, on_v1, on_v2
from tests.support.server import as_flags, serve

RUNNER = f"vllm_ascend.worker.{'model_runner_v1' if IS_V1 else 'v2.model_runner'}:NPUModelRunner"


def rename_an_argument(owner, method):
    """The host goes on working, and the plugin's hook no longer fits."""
    stock = getattr(resolve_name(owner), method)

    def renamed(self, *args, **kwargs):
        return stock(self, *args, **kwargs)

    renamed.__signature__ = inspect.signature(lambda self, renamed: None)
    setattr(resolve_name(owner), method, renamed)


def once_the_runner_is_built(change, rank=0):
    worker = resolve_name("vllm_ascend.worker.worker:NPUWorker")
    stock = worker.init_device

    def init_device(self):
        stock(self)
        if self.rank == rank:
            change()

    worker.init_device = init_device


def in_the_frontend():
    rename_an_argument("vllm.v1.engine.output_processor:OutputProcessor", "process_outputs")


def in_the_core():
    rename_an_argument("vllm.v1.core.sched.async_scheduler:AsyncScheduler", "update_from_output")


def in_one_worker():
    once_the_runner_is_built(lambda: rename_an_argument(RUNNER, "execute_model"), rank=1)


@pytest.mark.parametrize(
    ("plant", "named", "args"),
    [
        pytest.param(in_the_frontend, "process_outputs", {}, marks=extended_on_v2),
        pytest.param(in_the_core, "update_from_output", {}, marks=extended_on_v2),
        (in_one_worker, "execute_model", {"tensor_parallel_size": 2}),
    ],
    ids=["frontend", "core", "worker"],
)
def test_a_server_answers_with_a_hook_missing(tmp_path, oracle, plant, named, args):
    args = engine_args(**speculating("mtp"), **args)
    with serve(
        args.pop("model"), *as_flags(args), log_file=tmp_path / "log", before=plant
    ) as server:
        body = {"model": server.model, "prompt": "abc", "max_tokens": 8, "temperature": 0}
        reply = server.client.completions.create(**body)
        assert reply.choices[0].text.encode() == bytes(oracle.greedy("abc", 8))
        assert "ascend_spec:" not in requests.get(f"{server.url}/metrics").text
        if (
            IS_V1
        ):  # The frontend knows that the host's sampler, which would ignore this, is serving.
            with pytest.raises(openai.BadRequestError, match="not yet supported"):
                server.client.completions.create(**body | {"logit_bias": {"97": 1}})
        log = server.log_file.read_text()
    (warning,) = (line for line in log.splitlines() if OFF in line)
    assert named in warning
    assert " is on." not in log


def another_release():
    from ascend_spec.hosts import releases

    releases.version = lambda distribution: "0.31.1"
    releases.host_series.cache_clear()


def without_an_import():
    """The host has taken the name already, so only the plugin's import fails, midway."""
    module, name = (
        ("vllm_ascend.utils", "should_skip_allreduce_across_dp_group")
        if IS_V1
        else ("vllm.v1.worker.gpu.spec_decode.rejection_sampler", "gather_draft_sampled")
    )
    value = getattr(resolve_name(module), name)
    worker = resolve_name("vllm_ascend.worker.worker:NPUWorker")
    load_model = worker.load_model

    def with_the_name_back(*args, **kwargs):
        setattr(sys.modules[module], name, value)
        return load_model(*args, **kwargs)

    once_the_runner_is_built(lambda: delattr(sys.modules[module], name))
    worker.load_model = with_the_name_back


def half_imported(llm):
    specs = {
        name: inspect.getattr_static(m, "__spec__", None) for name, m in [*sys.modules.items()]
    }
    return [name for name, spec in specs.items() if getattr(spec, "_initializing", False)]


@pytest.mark.parametrize(
    ("plant", "named"),
    [
        (another_release, "found vllm-ascend 0.31.1"),
        pytest.param(in_the_core, "update_from_output", marks=pytest.mark.extended),
        pytest.param(without_an_import, "lacks what the plugin imports", marks=extended_on_v2),
    ],
    ids=["release", "hook", "import"],
)
def test_nothing_of_the_plugin_is_left_in_the_engine(oracle, plant, named):
    with Engine(**speculating("eagle3"), before=plant) as engine:
        (warning,) = (line for line in engine.log.splitlines() if OFF in line)
        assert named in warning
        assert engine.tokens(["abc"], temperature=0) == [oracle.greedy("abc")]
        assert not plugin_parts(engine)
        assert not engine.call(half_imported)
        assert refuses_min_p(engine) == IS_V1
        additional = engine.call(lambda llm: llm.llm_engine.vllm_config.additional_config)
        assert "ascend_spec" not in str(additional)


@pytest.mark.parametrize(
    ("plant", "named"), [(another_release, r"0\.31\.1"), (in_the_core, "update_from_output")]
)
def test_a_server_with_an_option_stops_instead(plant, named):
    with pytest.raises(EngineError, match=f"ascend_spec: .*{named}.* Set ASCEND_SPEC=0") as refusal:
        Engine(**speculating("eagle3"), options={}, before=plant)
    assert "checkpoint shards" not in str(refusal.value)


def test_a_limit_of_the_plugins_stops_no_server():
    def plan(llm):
        from vllm import EngineArgs

        from ascend_spec.hosts.planning.plan import Plan

        args = engine_args(**speculating("ngram", 256), max_num_seqs=1)
        return Plan.of(EngineArgs(**args).create_engine_config())

    with Engine(start=False) as process:
        assert process.call(plan) is None
        assert f"{OFF}: num_speculative_tokens may be 255 at most" in process.log


@on_v1
def test_the_stock_host_does_not_take_over_where_it_would_die_later(tmp_path):
    with pytest.raises(EngineError, match="does not take over, because without the patch short_dr"):
        Engine(**with_32_positions("eagle3", tmp_path), before=in_the_frontend)


def a_newer_vllm():
    from ascend_spec.hosts import releases

    version = releases.version
    releases.version = lambda name: "0.36.0" if name == "vllm" else version(name)


def the_hosts_main_branch():
    from ascend_spec.hosts import releases

    version = releases.version
    releases.version = lambda name: "0.19.1.dev9+g12" if name == "vllm-ascend" else version(name)
    releases.host_series.cache_clear()


@pytest.mark.parametrize(
    ("plant", "named"),
    [(a_newer_vllm, r"vLLM 0\.36\.0"), (the_hosts_main_branch, r"as in VLLM_VERSION=0\.\d+\.\d")],
)
def test_the_stock_host_does_not_take_over_where_its_tokens_would_be_wrong(plant, named):
    with pytest.raises(EngineError, match=f"{named}.* without the patch hybrid_"):
        Engine(**shapes.model_args("qwen3_5"), **shapes.drafting("mtp"), before=plant)


@on_v1
def test_a_patch_that_is_in_the_config_already_stays_and_is_named(tmp_path, oracle):
    with Engine(**with_32_positions("eagle3", tmp_path), before=in_the_core) as engine:
        assert "Its config keeps the patch short_drafter" in engine.log
        assert engine.tokens(["ponm" * 6], temperature=0) == [oracle.greedy("ponm" * 6)]


@on_v1
def test_a_patchs_own_question_to_an_unfit_host_stops_no_server(oracle):
    def plant():
        from ascend_spec.hosts.patches import short_drafter

        del short_drafter._positions

    with Engine(**speculating("eagle3"), before=plant) as engine:
        assert f"{OFF}: starting it raised NameError" in engine.log
        assert engine.tokens(["abc"], temperature=0) == [oracle.greedy("abc")]


def with_a_sampler_of_the_models():
    from vllm.v1.worker.gpu.model_states.interface import ModelState
    from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler

    def custom_sampler(state, sampler):
        sampler.__class__ = type("ModelSampler", (type(sampler),), {})
        speculative = state.vllm_config.speculative_config
        return sampler, RejectionSampler(sampler, speculative, state.device)

    ModelState.custom_sampler = custom_sampler


@on_v2
@pytest.mark.extended
def test_the_scheduler_follows_a_worker_that_keeps_a_models_sampler():
    """The plugin's scheduler would take a preempted request's token back, for its own sampler."""
    args = speculating(
        "draft_model", model=checkpoint("target"), draft_sample_method="probabilistic"
    )
    args |= {"num_gpu_blocks_override": 4, "async_scheduling": False}
    prompts, seeds = [("ponm" * 31)[: 120 + n] for n in range(3)], [{"seed": n} for n in range(3)]

    def run(**env):
        with Engine(**args, env=env, before=with_a_sampler_of_the_models) as engine:
            tokens = engine.tokens(prompts, seeds, max_tokens=16, ignore_eos=True)
            assert engine.metric("num_preemptions") > 0
            return tokens, engine.acceptance(), engine.log

    tokens, acceptance, log = run()
    assert "rule: the host's" in log
    # The target drafts for itself, so its sampled drafts are all accepted, and argmax ones are not.
    assert acceptance[0] > 0.95
    assert tokens == run(ASCEND_SPEC="0")[0]
