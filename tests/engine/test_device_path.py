"""A server does what it would on an NPU, under the device's rules: trial, kernels and graphs."""

import json
import re

import pytest

from ascend_spec import emulator
from ascend_spec.emulator.device_path import FAILING_KERNELS, SWITCH
from ascend_spec.tools.client import Client
from ascend_spec.tools.doctor.deployment import check_deployment
from tests.engine.test_first_run import greedy
from tests.support.engine import engine_args, speculating, with_graphs
from tests.support.host import extended_on_v1, extended_on_v2
from tests.support.server import as_flags, serve

pytestmark = pytest.mark.skipif(not emulator.is_active(), reason="sets the emulator's switch")


def started(folder, log, ranks=1, **env):
    args = speculating("mtp", 2) | with_graphs("FULL_DECODE_ONLY", [3]) | {"max_num_seqs": 1}
    args = engine_args(**args, tensor_parallel_size=ranks)
    env = {SWITCH: "1", "VLLM_CACHE_ROOT": str(folder), **env}
    return serve(args.pop("model"), *as_flags(args), log_file=folder / log, env=env)


def passed_stages(folder, backend):
    files = [json.loads(path.read_text()) for path in folder.rglob(f"trial-{backend}-*.json")]
    return [stage for stages in files for stage in stages if not stages[stage]["failure"]]


def assert_serves(server, oracle):
    assert greedy(server) == oracle.greedy("abc", 8)
    assert greedy(server, temperature=1, extra_body={"top_k": 1}) == oracle.greedy("abc", 8)
    assert server.metric("vllm:spec_decode_num_accepted_tokens_total") > 0


@extended_on_v1
def test_the_kernels_pass_their_trial_and_serve(tmp_path, oracle):
    with started(tmp_path, "log") as server:
        assert_serves(server, oracle)
    assert "back end: triton, because its kernels passed" in server.log_file.read_text()
    assert passed_stages(tmp_path, "triton") == [
        "check",
        "direct launch",
        "lookup",
        "native",
        "host",
    ]


@extended_on_v2
def test_torch_passes_its_trial_and_serves_if_the_kernels_fail(tmp_path, oracle):
    with started(tmp_path, "log", **{FAILING_KERNELS: "1"}) as server:
        assert_serves(server, oracle)
        findings = check_deployment([Client(server.url, 30)])
        assert any("the Triton kernels failed" in found.detail for found in findings)
    log = server.log_file.read_text()
    assert re.search("WARNING.*kernels failed.*did not compile.*torch back end serves", log)
    assert passed_stages(tmp_path, "torch") == ["check", "lookup", "host"]
    assert passed_stages(tmp_path, "triton") == []


@pytest.mark.extended
def test_two_ranks_start_and_serve(tmp_path, oracle):
    with started(tmp_path, "log", ranks=2, **{FAILING_KERNELS: "1"}) as server:
        assert_serves(server, oracle)
