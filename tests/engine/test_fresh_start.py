"""Starts as an operator's: a new process, the default start method, and nothing imported before.

Every other engine of the suite forks from a process that has imported the whole host, where a wrong
order of imports cannot show.
"""

import json
import os
import subprocess
import sys

import pytest

from tests.checkpoints import ROOT
from tests.engine.test_clusters import DP2, RECOMPUTE, connector, nodes_of
from tests.support import shapes
from tests.support.engine import engine_args, speculating
from tests.support.host import oldest_and_newest
from tests.support.proxy import proxy
from tests.support.server import as_flags, serve_together

EXTENDED = pytest.mark.extended


def start(folder, nodes):
    # A new process would not find the tests' connector.
    commands, env = [], {"PYTHONPATH": f"{os.environ.get('PYTHONPATH', '')}{os.pathsep}{ROOT}"}
    for index, node in enumerate(nodes):
        args = engine_args(**node)
        commands.append((args.pop("model"), as_flags(args), folder / f"{index}.log", env))
    return serve_together(commands, afresh=True)


def assert_served_by_the_plugin(server, url, expected, engines=1):
    gauges = [server.metric(f"ascend_spec:{name}") for name in ("info", "draft_len")]
    assert gauges == [engines, 3 * engines], "they exist before the first request"
    (reply,) = shapes.OverHttp([url], [server]).complete(["abc"], [{}], temperature=0, max_tokens=8)
    assert reply.tokens == expected[:8]
    assert server.metric("vllm:spec_decode_num_accepted_tokens_total") > 0
    assert server.log_file.read_text().count(" is on.") == engines


def deepseek(*nodes):
    args = shapes.model_args("deepseek") | shapes.drafting("mtp", sampled=False)
    return [args | node for node in nodes], shapes.without_speculation("deepseek")[0][0].tokens


def test_tensor_parallelism(tmp_path, oracle):
    with start(tmp_path, [speculating("mtp") | {"tensor_parallel_size": 2}]) as (server,):
        assert_served_by_the_plugin(server, server.url, oracle.greedy("abc", 8))


@EXTENDED
@pytest.mark.parametrize("layout", ["DP", "nnodes"])
def test_ranks_and_nodes(tmp_path, layout):
    nodes, expected = deepseek(*[DP2] if layout == "DP" else nodes_of(layout))
    with start(tmp_path, nodes) as (server,):
        assert_served_by_the_plugin(server, server.url, expected, 1 + (layout == "DP"))


@EXTENDED
def test_prefill_and_decode_apart(tmp_path):
    roles = connector(tmp_path, "kv_producer"), connector(tmp_path, "kv_consumer") | RECOMPUTE
    nodes, expected = deepseek(*roles)
    with start(tmp_path, nodes) as (prefill, decode), proxy(prefill.url, decode.url) as url:
        assert_served_by_the_plugin(decode, url, expected)


@oldest_and_newest
@EXTENDED
@pytest.mark.parametrize(
    ("model", "args"),
    [
        ("v4_w8a8", {"tensor_parallel_size": 2, "enable_expert_parallel": True}),
        ("deepseek_v32", {}),
        ("qwen3_5_images", {}),
    ],
)
def test_the_other_families(tmp_path, model, args):
    node = shapes.model_args(model) | shapes.drafting("mtp", sampled=False) | args
    with start(tmp_path, [node]) as (server,):
        expected = shapes.without_speculation(model)[0][0].tokens
        assert_served_by_the_plugin(server, server.url, expected)


SCRIPT = """
import json, sys
from prometheus_client import generate_latest
from vllm import LLM, SamplingParams

if __name__ == "__main__":
    llm = LLM(**json.loads(sys.argv[1]))
    (result,) = llm.generate("abc", SamplingParams(temperature=0, max_tokens=8))
    print("tokens:", list(result.outputs[0].token_ids), generate_latest().decode())
"""


@EXTENDED
def test_llm_in_a_script(tmp_path, oracle):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    args = json.dumps(engine_args(**speculating("mtp"), tensor_parallel_size=2))
    variables = {**os.environ, "OMP_NUM_THREADS": "1"}
    variables.pop("VLLM_WORKER_MULTIPROC_METHOD", None)
    done = subprocess.run(
        [sys.executable, script, args], env=variables, capture_output=True, text=True, timeout=400
    )
    assert f"tokens: {oracle.greedy('abc', 8)}" in done.stdout, (done.stdout + done.stderr)[-8000:]
    assert "ascend_spec:info{" in done.stdout
