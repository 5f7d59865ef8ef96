"""The start-up check names what a host lacks, and the plugin touches the host in checked ways."""

import ast
import inspect
import re
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name

import pytest

from tests.checkpoints import ROOT
from tests.engine.test_stepping_aside import RUNNER
from tests.support import probes
from tests.support.engine import Engine, EngineError, speculating
from tests.support.host import IS_V1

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
        del runner.speculator.current_draft_step


def drop_a_written_attribute(runner):
    if IS_V1:
        del runner.drafter._runnable
    else:
        del runner.speculator.use_draft_logits


def take_a_name_of_ours(runner):
    runner._spec_sampler = None


def by_host(on_v1, on_v2):
    return on_v1 if IS_V1 else on_v2


@pytest.mark.parametrize(
    ("drift", "named"),
    [
        (without_a_method, by_host("attn_update_stack_num_spec_norm", "masks_logits")),
        (without_an_argument, by_host("argument cad", "argument req_idx")),
        (with_a_further_argument, "argument extra of \\w*Scheduler.update_from_output"),
        (without_a_field, "SamplingParams.all_stop_token_ids"),
        (after("__init__", take_a_name_of_ours), "_spec_sampler"),
        (after("__init__", drop_a_written_attribute), by_host("_runnable", "use_draft_logits")),
        (after("__init__", drop_a_read_attribute), by_host("use_compress", "current_draft_step")),
    ],
    ids=["method", "argument", "new argument", "field", "clash", "written", "read"],
)
def test_drift_is_named_before_the_weights_load(drift, named):
    args = speculating("eagle3", draft_sample_method="probabilistic")
    with pytest.raises(EngineError, match=f"ascend_spec: .*{named}.* Set ASCEND_SPEC=0") as refusal:
        Engine(**args, options={"on_nan": "raise"}, before=drift)
    assert "checkpoint shards" not in str(refusal.value)


def test_the_docs_record_how_this_releases_patches_stack():
    """A patch that newly shares a method must be placed among the others, on purpose."""

    def stacks(llm):
        from ascend_spec.hosts import patches

        return patches.stacks()

    page = (ROOT / "docs/developer/patches.md").read_text()
    rows = re.findall(r"^\| `(\w+\.\w+)` \| (.*) \|$", page, re.M)
    recorded = {method: re.findall(r"\w+", names) for method, names in rows}
    with Engine(**speculating("eagle3"), start=False) as process:
        found = process.call(stacks)
    assert found
    assert found == {m: [n for n in recorded.get(m, ()) if n in found[m]] for m in found}


def test_every_patch_of_this_release_fits_its_target():
    def misfits(llm):
        from ascend_spec.hosts.attach.host_check import check_host
        from ascend_spec.hosts.patches import PATCHES, wrapper_of

        patches = [p for p in PATCHES if p.releases.holds() and p.process != "config"]
        check_host(f"ascend_spec.hosts.patches.{patch.name}" for patch in patches)
        targets = [[cls.__name__ for cls in wrapper_of(patch).HOST.__mro__] for patch in patches]
        return [p.name for p, names in zip(patches, targets, strict=True) if p.target not in names]

    with Engine(**speculating("ngram")) as engine:
        assert engine.call(misfits) == []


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


def test_no_class_that_the_host_tests_by_exact_type_is_subclassed():
    tested = compared_by_exact_type()
    assert tested >= by_host(
        {"VocabParallelEmbedding"}, {"AscendMTPSpeculator", "AscendMTPSpeculator310"}
    )
    with Engine(**speculating("mtp", draft_sample_method="probabilistic")) as engine:
        (changed,) = engine.on_workers(subclassed)
    assert {"NPUWorker", "NPUModelRunner"} <= changed
    assert sorted(tested & changed - {"object"}) == []
    assert not [name for name in tested if re.search("Scheduler$|AsyncOutput$|RunnerOutput$", name)]


def test_the_host_is_written_through_the_helper_alone():
    def assignments(source):
        nodes = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Attribute))
        stored = [ast.unparse(node) for node in nodes if isinstance(node.ctx, ast.Store)]
        return [target for target in stored if not re.fullmatch(r"self\.\w+", target)]

    assert assignments(inspect.getsource(take_a_name_of_ours)) == ["runner._spec_sampler"]
    found = [
        target
        for path in (ROOT / "ascend_spec/hosts").rglob("*.py")
        for target in assignments(path.read_text())
    ]
    assert found == ["instance.__class__"]
