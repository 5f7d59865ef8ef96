"""Whatever fails in a back end's trial, a server with no option answers, and says who samples."""

import re
from functools import partial

import openai
import pytest
import requests

from ascend_spec.trial.stages import TIME_LIMIT
from tests.support import planted_trial, shapes
from tests.support.engine import OFF, Engine, engine_args, sampling_params, speculating
from tests.support.host import IS_V1, extended_on_v2
from tests.support.server import as_flags, serve
from tests.trial.test_trial import CAUSES

EXTENDED = pytest.mark.extended


def started(tmp_path, *plants, **args):
    args = engine_args(**speculating("mtp") | args)
    env = {"VLLM_CACHE_ROOT": str(tmp_path), TIME_LIMIT: "30" if "hang" in str(plants) else ""}
    before = partial(planted_trial.with_faults, *plants)
    return serve(
        args.pop("model"), *as_flags(args), log_file=tmp_path / "log", env=env, before=before
    )


def greedy(server, **fields):
    body = {"model": server.model, "prompt": "abc", "max_tokens": 8, "temperature": 0}
    return list(server.client.completions.create(**body | fields).choices[0].text.encode())


@EXTENDED
@pytest.mark.parametrize("fault", CAUSES)
def test_the_torch_back_end_serves_if_the_kernels_fail(tmp_path, oracle, fault):
    with started(
        tmp_path, f"triton={fault}", tensor_parallel_size=1 + (fault == "crash")
    ) as server:
        assert greedy(server) == oracle.greedy("abc", 8)
        log = server.log_file.read_text()
    cause = CAUSES[fault].replace(" 3 s", " 30 s")
    assert (
        len(re.findall(f"WARNING.*Triton kernels failed.*{cause}.*torch back end serves", log)) == 1
    )
    assert "back end: torch, because the Triton kernels failed their check" in log


@extended_on_v2
def test_the_hosts_sampler_serves_if_both_fail(tmp_path, oracle):
    with started(tmp_path, "triton=compile error", "torch=crash") as server:
        assert greedy(server) == oracle.greedy("abc", 8)
        assert 'backend="host"' in requests.get(f"{server.url}/metrics").text
        if IS_V1:  # The host's sampler would ignore it.
            with pytest.raises(openai.BadRequestError, match="not yet supported"):
                greedy(server, logit_bias={"97": 1})
        log = server.log_file.read_text()
    assert re.search("WARNING.*keeping the host's sampler, because .*ub overflow.*507035", log)
    assert "back end: the host's" in log
    assert OFF not in log


@EXTENDED
def test_a_command_that_needs_a_patch_starts_with_the_hosts_sampler(tmp_path):
    args = shapes.model_args("qwen3_5") | shapes.drafting("mtp", sampled=False)
    before = partial(planted_trial.with_faults, "triton=crash", "torch=wrong token")
    with Engine(**args, env={"VLLM_CACHE_ROOT": str(tmp_path)}, before=before) as engine:
        assert re.search("back end: the host's\n.*patches: .*hybrid_", engine.log)
        replies = shapes.greedy(shapes.InProcess(engine))
    shapes.assert_same(replies, shapes.without_speculation("qwen3_5")[0], "qwen3_5")


@EXTENDED
def test_a_slower_sampler_is_logged_shown_and_warned_of(tmp_path):
    with started(tmp_path, "kernels=torch", "triton=very slow") as server:
        metrics, log = requests.get(f"{server.url}/metrics").text, server.log_file.read_text()
    (ratio,) = re.findall(
        r'sampler_time_ratio{batch_size="1",case="greedy",engine="0"} (.*)', metrics
    )
    assert float(ratio) > 1.1
    assert f"time over the host's sampler's: greedy {float(ratio):.2f}x at batch 1" in log
    assert re.search("WARNING.*takes longer than the host's .* greedy requests.*ASCEND_SPEC=0", log)


@EXTENDED
def test_a_trace_shows_the_plugins_share():
    def ranges(llm):
        from torch.profiler import profile

        with profile() as trace:
            llm.generate("abc", sampling_params(max_tokens=3), use_tqdm=False)
        return {event.name for event in trace.events() if event.name.startswith("ascend_spec")}

    names = "verify", "draft", "prepare drafts", "sample drafts"
    with Engine(**speculating("eagle3")) as engine:
        assert engine.call(ranges) == {f"ascend_spec: {name}" for name in names}
