"""The plugin beside the host's other modes, devices and front ends."""

import json
import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import openai
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode

from ascend_spec import emulator
from tests.checkpoints import POISON, checkpoint
from tests.support import planted_trial, probes
from tests.support.engine import Engine, EngineError, engine_args, speculating
from tests.support.host import IS_V1, extended_on_v2, on_v1, on_v2, with_our_sp
from tests.support.server import SMALL_AND_EAGER, serve

SAMPLED = {"draft_sample_method": "probabilistic"}


@extended_on_v2
def test_the_rust_front_end_serves_beside_faults(tmp_path, oracle):
    drafter = Path(checkpoint("draft_model"))
    weights = load_file(drafter / "model.safetensors")
    weights["model.norm.weight"].fill_(torch.nan)
    (broken := tmp_path / "drafter").mkdir()
    save_file(weights, broken / "model.safetensors", {"format": "pt"})
    (broken / "config.json").symlink_to(drafter / "config.json")
    config = speculating("draft_model", model=str(broken))["speculative_config"]
    flags = ["--speculative-config", json.dumps(config), "--dtype", "float32", *SMALL_AND_EAGER]
    flags += ["--max-model-len", "256"]
    rust = {"VLLM_USE_RUST_FRONTEND": "1"}
    with serve(checkpoint("poisoned"), *flags, log_file=tmp_path / "log", env=rust) as server:

        def complete(prompt):
            params = {"model": server.model, "max_tokens": 8, "temperature": 0}
            return server.client.completions.create(prompt=prompt, **params).choices[0].text

        assert complete("abc").encode() == bytes(oracle.greedy("abc", 8))
        with pytest.raises(openai.APIError):
            complete(f"ab{POISON}")
        assert complete("dd").encode() == bytes(oracle.greedy("dd", 8))
        log = server.log_file.read_text()
    assert "drafts held NaN" in log
    assert "Rust" in log
    assert "stop_string_in_draft" not in log, "this frontend has no such patch"


@pytest.mark.parametrize(
    ("switch", "outcome"),
    [("0", "ascend_spec is off \\("), ("1", r"lacks \w+\.apply_config_platform_defaults")],
)
def test_a_platform_that_lacks_a_hook(switch, outcome):
    def configure():
        from vllm import EngineArgs
        from vllm.platforms import current_platform

        from ascend_spec.hosts import register
        from ascend_spec.hosts.planning.plan import Plan

        config = EngineArgs(**engine_args(**speculating("ngram"))).create_engine_config()
        platform = type(current_platform)
        del platform.hooked_by_ascend_spec
        for cls in platform.__mro__:
            if "apply_config_platform_defaults" in vars(cls):
                del cls.apply_config_platform_defaults
        os.environ["ASCEND_SPEC"] = switch
        register()
        platform.check_and_update_config(config)
        raise RuntimeError(f"the plan is {Plan.of(config)}")

    with pytest.raises(EngineError, match=f"(?s){outcome}.*Error: the plan is None"):
        Engine(before=configure, env={"ASCEND_SPEC": "0"})


class ReplacedOperators(TorchDispatchMode):
    """Notes the plugin's calls of the operators that batch invariance gives other signatures."""

    def __init__(self):
        super().__init__()
        source = Path(find_spec("vllm_ascend.batch_invariant").origin).read_text()
        self.replaced, self.called = set(re.findall(r'impl\("(aten::\w+)"', source)), set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        frame = sys._getframe(1)
        while (module := frame.f_globals.get("__name__", "")).split(".")[0] == "torch":
            frame = frame.f_back
        if module.startswith("ascend_spec.") and ".emulator" not in module:
            self.called.add(func.name())
        return func(*args, **(kwargs or {}))


@extended_on_v2
def test_no_call_misfits_an_operator_of_batch_invariance():
    def generate_watched(llm):
        from vllm_ascend import batch_invariant

        from ascend_spec import SamplingBatch, verify
        from ascend_spec.hosts.worker.reports import StepReporter
        from tests.support.engine import _generate

        def last_dimension_of_floats(x, *args, **kwargs):
            """What every host's replacement of the two sums can do on a device."""
            caller = sys._getframe(1).f_globals["__name__"]
            if caller.startswith("ascend_spec.") and ".emulator" not in caller:
                assert x.is_floating_point()
                assert args in [(-1,), (x.dim() - 1,)]
                assert kwargs.keys() <= {"keepdim"}
            return batch_invariant.torch_sum(x, *args, **kwargs)

        torch.sum = torch.Tensor.sum = last_dimension_of_floats
        params = [{"top_p": 0.9, "frequency_penalty": 0.5}, {"top_k": 3, "logprobs": 1}, {}]
        with ReplacedOperators() as watch:
            for batch in (params, params[2:], [{"temperature": 0}]):
                outputs = _generate(
                    llm, ["abc"] * len(batch), [{"max_tokens": 8, **p} for p in batch]
                )
                assert [len(output.token_ids) for output in outputs] == [8] * len(batch)
            # This engine has no KV pool, and too few tokens for the path of a small top-k.
            StepReporter(1, "cpu", False).note_passed_on([torch.ones(2, 3, dtype=torch.float16)])
            one = torch.ones(1, dtype=torch.int64)
            cut = SamplingBatch(
                temperature=one.float(), seeds=one, positions=one, top_k=2 * one, top_p=one / 2
            )
            verify(torch.zeros(1, 1, 2048), one.new_empty(1, 0), cut)
        return watch.replaced, watch.called

    args = {"options": {"verification": "block"}, "logprobs_mode": "processed_logits"}
    invariant = {"VLLM_BATCH_INVARIANT": "1"} if IS_V1 else {}  # 0.35 needs its kernels.
    with Engine(**speculating("eagle3", **SAMPLED), **args, env=invariant) as engine:
        replaced, called = engine.call(generate_watched)
    assert "aten::mm" in replaced
    assert "aten::sum.dim_IntList" in called
    assert not replaced & called


def as_on_a_device_without_nan():
    import torch_npu

    from ascend_spec.ops.torch_backend import TorchBackend
    from ascend_spec.trial import backends

    class Saturating(TorchBackend):
        def verify(self, logits, *rest, **more):
            return super().verify(logits.nan_to_num(), *rest, **more)

    torch_npu.npu.utils.is_support_inf_nan = lambda: False
    planted_trial.passing()
    backends.make_backend = lambda *_: Saturating()


@extended_on_v2
def test_a_device_without_nan_starts_and_says_so(oracle):
    args = {**speculating("eagle3"), "options": {"backend": "triton"}}
    with Engine(**args, before=as_on_a_device_without_nan) as engine:
        assert "the NaN guard is off" in engine.log
        assert engine.tokens(["abc"], temperature=0) == [oracle.greedy("abc")]


@on_v1
def test_the_other_runner_gets_the_stock_host_or_a_refusal():
    def configure(options):
        from vllm import EngineArgs

        from ascend_spec.hosts.planning.plan import Plan

        sys.modules["vllm.config.vllm"].HAS_TRITON = True  # As on a device.
        args = engine_args(**speculating("eagle3"), options=options)
        config = EngineArgs(**args).create_engine_config()
        raise RuntimeError(f"the plan is {Plan.of(config)}")

    other = {"VLLM_USE_V2_MODEL_RUNNER": "1"}
    with pytest.raises(EngineError, match=r"(?s)WARNING.*is off, and .*RUNNER is 1.*plan is None"):
        Engine(before=lambda: configure(None), env=other)
    with pytest.raises(EngineError, match=r"RUNNER is 1. Set ASCEND_SPEC=0"):
        Engine(before=lambda: configure({"on_nan": "raise"}), env=other)


def with_kernels_that_fail_on_rank_1():
    from vllm.distributed import get_tp_group

    from ascend_spec.ops.torch_backend import TorchBackend
    from ascend_spec.trial import backends

    def make_backend(name, *_):
        assert name == "torch" or get_tp_group().rank_in_group == 0, "ub overflow"
        return type("Kernels", (TorchBackend,), {"name": name})()

    planted_trial.passing()
    backends.make_backend = make_backend


@extended_on_v2
def test_all_ranks_use_one_back_end_and_report_a_fault_once():
    args = {**speculating("eagle3"), "model": checkpoint("poisoned"), "tensor_parallel_size": 2}
    with Engine(**args, before=with_kernels_that_fail_on_rank_1) as engine:
        names = engine.on_workers(lambda worker: probes.verifier_of(worker).backend.name)
        assert names == ["torch", "torch"]
        assert "ub overflow" in engine.log
        assert "back end: torch, because the Triton kernels failed their check" in engine.log
        outputs = engine.generate(["abc", POISON], max_tokens=4)
        assert [output.finish_reason for output in outputs] == ["length", "error"]
        assert engine.log.count("logits held NaN") == 1


@with_our_sp
def test_the_compile_cache_tells_the_plugin_from_the_stock_host():
    def hashes():
        from vllm import EngineArgs

        args = engine_args(**speculating("eagle3"), options={"drafter_sp": "on"})
        args["additional_config"]["enable_flashcomm1"] = True
        found = []
        for switch in "110":
            os.environ["ASCEND_SPEC"] = switch
            config = EngineArgs(**args, tensor_parallel_size=2).create_engine_config()
            found.append(config.compute_hash())
        raise RuntimeError(f"{len(set(found[:2]))} with it, {len(set(found))} in all")

    with pytest.raises(EngineError, match="1 with it, 2 in all"):
        Engine(before=hashes)


@on_v2
@pytest.mark.skipif(not emulator.is_active(), reason="concerns the emulator")
def test_triton_may_be_imported_before_torch():
    script = "import vllm_ascend, triton.language as tl; tl.insert_slice"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
