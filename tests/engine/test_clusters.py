"""DeepSeek over HTTP: data parallelism, two nodes, and prefill and decode apart."""

from contextlib import contextmanager

import pytest

from ascend_spec.emulator.collectives import RENDEZVOUS_DIR
from tests.support import shapes
from tests.support.engine import Engine, engine_args, with_graphs
from tests.support.host import IS_0_23, on_0_23
from tests.support.oracle import Oracle
from tests.support.proxy import proxy
from tests.support.reference import SIGNIFICANCE
from tests.support.server import as_flags, free_port, serve_together
from tests.support.shapes import OverHttp, drafting, model_args

MODEL, EXTENDED = "deepseek", pytest.mark.extended
FULL = with_graphs("FULL_DECODE_ONLY", [8, 16])
DP2 = {"data_parallel_size": 2, "enable_expert_parallel": True}
ONE_FRONT_END = {"api_server_count": 1}
RECOMPUTE = {"recompute_scheduler_enable": True}
RECOMPUTE = {"additional_config": RECOMPUTE if IS_0_23 else {"scheduler_config": RECOMPUTE}}
LM_HEAD_TP = {"additional_config": {"finegrained_tp_config": {"lmhead_tensor_parallel_size": 2}}}


@contextmanager
def cluster(folder, nodes, rule, speculation):
    """`nodes` holds each command's own engine arguments."""
    commands = []
    for index, node in enumerate(nodes):
        args = engine_args(
            **model_args(MODEL), **speculation, options={"verification": rule}, **node
        )
        env = {RENDEZVOUS_DIR: str(folder)}
        commands.append((args.pop("model"), as_flags(args), folder / f"{index}.log", env))
    with serve_together(commands) as servers:
        yield servers


def connector(folder, role):
    config = {
        "kv_connector": "FileConnector",
        "kv_connector_module_path": "tests.support.file_connector",
    }
    config |= {"kv_role": role, "kv_connector_extra_config": {"folder": str(folder)}}
    return {"kv_transfer_config": config, "enable_prefix_caching": False}


def assert_exact(deployment):
    """Short replies, so that a third of the tests are of the first step."""
    oracle, trials = Oracle(MODEL), 128 if IS_0_23 else 48
    params = [{"seed": seed} for seed in range(trials)]
    replies = deployment.complete(["ab"] * trials, params, max_tokens=9, **shapes.SAMPLING)
    samples = [reply.tokens for reply in replies]
    try:
        assert oracle.p_value("ab", samples, **shapes.SAMPLING) > SIGNIFICANCE
        assert oracle.p_value("ab", samples, temperature=1.7, top_k=8) < SIGNIFICANCE
    finally:
        oracle.close()


def nodes_of(layout):
    meeting = {"data_parallel_address": "127.0.0.1", "data_parallel_rpc_port": free_port()}
    half = {**DP2, **meeting, "data_parallel_size_local": 1}
    across = {"tensor_parallel_size": 2, "nnodes": 2, "master_addr": "127.0.0.1"}
    across["master_port"] = free_port()
    balance = {"additional_config": {"enable_balance_scheduling": True}}
    return {
        "DP": [DP2 | ONE_FRONT_END],
        "balance scheduler": [DP2 | ONE_FRONT_END | balance],
        "headless DP": [
            half | ONE_FRONT_END,
            half | {"data_parallel_start_rank": 1, "headless": True},
        ],
        "external DP": [DP2 | meeting | FULL | {"data_parallel_rank": rank} for rank in (0, 1)],
        "nnodes": [across | {"node_rank": 0}, across | {"node_rank": 1, "headless": True}],
    }[layout]


@EXTENDED
@pytest.mark.parametrize(
    ("layout", "rule"),
    [
        ("DP", "coupled"),
        ("DP", "standard"),
        pytest.param("balance scheduler", "coupled", marks=on_0_23),
        *(
            pytest.param(layout, rule, marks=on_0_23)
            for layout in ("headless DP", "external DP", "nnodes")
            for rule in ("coupled", "standard")
        ),
    ],
)
def test_ranks_and_nodes(tmp_path, layout, rule):
    speculation = drafting("deepseek_mtp")
    with cluster(tmp_path, nodes_of(layout), rule, speculation) as servers:
        deployment = OverHttp([server.url for server in servers], servers)
        shapes.assert_promises(deployment, MODEL, rule, **speculation)
        if (layout, rule) == ("DP", "standard"):
            assert_exact(deployment)


@on_0_23
@EXTENDED
@pytest.mark.parametrize("rule", ["coupled", "standard"])
def test_lm_head_tp_with_one_rank_idle_while_the_other_prefills(tmp_path, rule):
    speculation = drafting("deepseek_mtp", 1)
    with cluster(tmp_path, [DP2 | ONE_FRONT_END | LM_HEAD_TP], rule, speculation) as servers:
        deployment = OverHttp([servers[0].url], servers)
        alone = deployment.complete(shapes.PROMPTS[3:], shapes.LENGTHS[3:], temperature=0)
        shapes.assert_same(alone, shapes.without_speculation(MODEL)[0][3:], MODEL)
        shapes.assert_promises(deployment, MODEL, rule, **speculation)


@pytest.mark.parametrize(
    ("rule", "decode_side"),
    [
        pytest.param("coupled", {}, id="coupled", marks=[] if IS_0_23 else EXTENDED),
        pytest.param("standard", {}, id="standard", marks=EXTENDED),
        *(
            pytest.param(
                rule,
                DP2 | ONE_FRONT_END | FULL,
                id=f"{rule}, DP, graphs",
                marks=[on_0_23, EXTENDED],
            )
            for rule in ("coupled", "standard")
        ),
    ],
)
def test_prefill_and_decode_apart(tmp_path, rule, decode_side):
    speculation = drafting("deepseek_mtp")
    nodes = [
        connector(tmp_path, "kv_producer"),
        connector(tmp_path, "kv_consumer") | RECOMPUTE | decode_side,
    ]
    with (
        cluster(tmp_path, nodes, rule, speculation) as (prefill, decode),
        proxy(prefill.url, decode.url) as url,
    ):
        deployment = OverHttp([url], [decode])
        shapes.assert_promises(deployment, MODEL, rule, **speculation, tolerance=shapes.MLA_PREFILL)
        assert decode.metric("vllm:external_prefix_cache_hits_total") > len(shapes.PROMPTS[3])
        if rule == "standard":
            assert_exact(deployment)
        else:  # A decode node may also have to prefill for itself.
            by_itself = shapes.greedy(OverHttp([decode.url], [decode]))
            shapes.assert_same(by_itself, shapes.without_speculation(MODEL)[0], MODEL)


@on_0_23
def test_the_stock_recompute_scheduler_still_needs_its_mend(tmp_path):
    args = {
        **model_args(MODEL),
        **drafting("mtp"),
        **connector(tmp_path, "kv_consumer"),
        **RECOMPUTE,
    }
    with Engine(**args, async_scheduling=True, env={"ASCEND_SPEC": "0"}) as engine:
        tokens = engine.tokens(shapes.PROMPTS, shapes.LENGTHS, temperature=0)
    assert tokens != [reply.tokens for reply in shapes.without_speculation(MODEL)[0]]
