"""A host that has drifted stops the start, with the name of what it lacks."""

import ast
import inspect
import re
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name

import pytest

from tests.checkpoints import ROOT
from tests.support import probes
from tests.support.engine import Engine, EngineError, speculating
from tests.support.host import IS_V1

RUNNER = f"vllm_ascend.worker.{'model_runner_v1' if IS_V1 else 'v2.model_runner'}:NPUModelRunner"
PROPOSER = "vllm_ascend.spec_decode.llm_base_proposer:AscendSpecDecodeBaseProposer"
STATES = "vllm.v1.worker.gpu.sample.states:SamplingStates"


def without_a_method():
    delattr(
        *(
            (resolve_name(PROPOSER), "attn_update_stack_num_spec_norm")
            if IS_V1
            else (resolve_name(STATES), "masks_logits")
        )
    )


def without_an_argument():
    if IS_V1:
        resolve_name(PROPOSER).set_inputs_first_pass = lambda self, next_token_ids: None
    else:
        resolve_name(STATES).masks_logits = lambda self: None


def with_a_further_argument():
    scheduler = resolve_name("vllm.v1.core.sched.scheduler:Scheduler")
    scheduler.update_from_output = lambda self, scheduler_output, model_runner_output, extra: None


def without_a_field():
    del resolve_name("vllm.sampling_params:SamplingParams").all_stop_token_ids


def after(method, change):
    """Changes the runner once a method of the host's has built what `change` needs."""

    def install():
        runner = resolve_name(RUNNER)
        stock = getattr(runner, method)

        def changed(self, *args, **kwargs):
            stock(self, *args, **kwargs)
            change(self)

        setattr(runner, method, changed)

    return install


def drop_a_read_attribute(runner):
    if IS_V1:
        del runner.drafter.use_compress
    else:
        del runner.sampler.logprobs_mode


def drop_a_written_attribute(runner):
    if IS_V1:
        del runner.drafter._runnable
    else:
        del runner.speculator.use_draft_logits


def take_a_name_of_ours(runner):
    runner._seed_source = None


def by_host(on_v1, on_v2):
    return on_v1 if IS_V1 else on_v2


@pytest.mark.parametrize(
    ("drift", "named", "before_the_weights"),
    [
        (without_a_method, by_host("attn_update_stack_num_spec_norm", "masks_logits"), True),
        (without_an_argument, by_host("argument cad", "argument req_idx"), True),
        (with_a_further_argument, "argument extra of \\w*Scheduler.update_from_output", True),
        (without_a_field, "SamplingParams.all_stop_token_ids", True),
        (after("__init__", take_a_name_of_ours), "_seed_source", True),
        (
            after(by_host("__init__", "load_model"), drop_a_written_attribute),
            by_host("_runnable", "use_draft_logits"),
            IS_V1,
        ),
        (
            after("initialize_kv_cache", drop_a_read_attribute),
            by_host("use_compress", "logprobs_mode"),
            False,
        ),
    ],
    ids=["method", "argument", "new argument", "field", "clash", "written", "read"],
)
def test_drift_stops_the_start(drift, named, before_the_weights):
    args = speculating("eagle3", draft_sample_method="probabilistic")
    with pytest.raises(EngineError, match=f"ascend_spec: .*{named}.* set ASCEND_SPEC=0") as refusal:
        Engine(**args, options={"on_nan": "raise"}, before=drift)
    assert ("checkpoint shards" not in str(refusal.value)) == before_the_weights


def names_touched(llm):
    """Every method and attribute of the host that the adapter overrides, reads or writes."""
    from ascend_spec.hosts import host_check
    from ascend_spec.hosts.touchpoints import is_hosts, touches_in

    def on_worker(worker):
        return [worker.worker, *worker.model_runner.extended_parts()]

    names, ours = set(), set()
    for module in host_check.our_modules():
        for mixin in host_check.mixins_in(module):
            names |= set(host_check.overrides_of(mixin))
        names |= {
            touch.path[0]
            for touch in touches_in(module)
            if is_hosts(touch.root) and not touch.root.__name__.endswith("Config")
        }
        names |= {touch.path[-1] for touch in touches_in(module) if touch.kind == "written"}
        for cls in vars(module).values():
            if isinstance(cls, type) and cls.__module__ == module.__name__:
                ours |= set(vars(cls))
    scheduler = llm.llm_engine.engine_core.engine_core.scheduler
    for part in [scheduler, scheduler._quarantine, *llm.collective_rpc(on_worker)[0]]:
        for owner, name in host_check.state_touched_by(part, "read"):
            is_config = type(owner).__module__.startswith("vllm.config")
            if any(map(is_hosts, type(owner).__mro__)) and not is_config and name not in ours:
                names.add(name)
    return names


def subclassed(worker):
    """The host's classes of the objects whose `type()` the plugin has changed."""
    runner = worker.model_runner
    parts = [worker.worker, runner, probes.drafter_of(worker), *vars(runner).values()]
    parts += vars(runner.sampler).values()
    plugin = re.compile(r"ascend_spec\.(?!emulator)")
    changed = [type(part) for part in parts if plugin.match(type(part).__module__)]
    return {cls.__name__ for changed_class in changed for cls in changed_class.__mro__}


def compared_by_exact_type():
    """The class names that the host compares with a `type(x)`, or with the name of one."""
    exact = re.compile(r"(type\(.*\)|.*\.__class__)(\.__name__)?")
    names = set()
    for package, folder in (("vllm_ascend", "."), ("vllm", "v1")):
        for path in Path(find_spec(package).origin).parent.joinpath(folder).rglob("*.py"):
            source = path.read_text()
            if not re.search(r"\btype\(|__class__", source):
                continue
            for node in ast.walk(ast.parse(source)):
                sides = [node.left, *node.comparators] if isinstance(node, ast.Compare) else []
                if any(exact.fullmatch(ast.unparse(side)) for side in sides):
                    names |= set(re.findall(r"\w+", ast.unparse(node)))
    return names


@pytest.fixture(scope="module")
def engine():
    with Engine(**speculating("mtp", draft_sample_method="probabilistic")) as engine:
        yield engine


def test_one_page_lists_all_that_is_touched(engine):
    listed = set(
        re.findall(
            r"\w+", " ".join(re.findall(r"`(.*?)`", (ROOT / "docs/attaching.md").read_text()))
        )
    )
    touched = engine.call(names_touched)
    assert len(touched) > 80
    assert ", ".join(sorted(touched - listed)) == ""


def test_no_class_that_the_host_tests_by_exact_type_is_subclassed(engine):
    tested = compared_by_exact_type()
    assert tested >= by_host(
        {"FullAttentionSpec"}, {"AscendMTPSpeculator", "AscendMTPSpeculator310"}
    )
    (changed,) = engine.on_workers(subclassed)
    assert {"NPUWorker", "NPUModelRunner"} <= changed
    assert sorted(tested & changed - {"object"}) == []
    assert not [name for name in tested if re.search("Scheduler$|AsyncOutput$|RunnerOutput$", name)]


def test_the_host_is_written_through_the_helper_alone():
    def assignments(source):
        nodes = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Attribute))
        stored = [ast.unparse(node) for node in nodes if isinstance(node.ctx, ast.Store)]
        return [target for target in stored if not re.fullmatch(r"self\.\w+", target)]

    assert assignments(inspect.getsource(take_a_name_of_ours)) == ["runner._seed_source"]
    found = [
        target
        for path in (ROOT / "ascend_spec/hosts").rglob("*.py")
        for target in assignments(path.read_text())
    ]
    assert found == ["instance.__class__"]
