"""DeepSeek over HTTP: data parallelism, two nodes, and prefill and decode apart."""

import re
import sys
from collections import Counter
from contextlib import contextmanager
from importlib.metadata import version

import pytest
import requests

from tests.support import shapes
from tests.support.engine import Engine, engine_args, speculating, with_graphs
from tests.support.features import runs
from tests.support.host import IS_V1, is_patched, on_v1, on_v2
from tests.support.oracle import Oracle
from tests.support.proxy import proxy
from tests.support.reference import SIGNIFICANCE
from tests.support.server import as_flags, free_port, serve, serve_together
from tests.support.shapes import OverHttp, drafting, model_args

MODEL, EXTENDED = "deepseek", pytest.mark.extended
FULL = with_graphs("FULL_DECODE_ONLY", [8, 16])
DP2 = {"data_parallel_size": 2, "enable_expert_parallel": True}
BY_LOAD = {"1": 3, "2": 1}
ONE_FRONT_END = {"api_server_count": 1}
LM_HEAD_TP = {"additional_config": {"finegrained_tp_config": {"lmhead_tensor_parallel_size": 2}}}


def scheduler_option(**option):
    return {"additional_config": option if IS_V1 else {"scheduler_config": option}}


RECOMPUTE = scheduler_option(recompute_scheduler_enable=True)


@contextmanager
def cluster(folder, nodes, rule, speculation, model=MODEL, **options):
    """`nodes` holds each command's own engine arguments."""
    commands = []
    for index, node in enumerate(nodes):
        args = engine_args(
            **model_args(model) | speculation | node, options={"verification": rule, **options}
        )
        commands.append((args.pop("model"), as_flags(args), folder / f"{index}.log", {}))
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
    oracle, trials = Oracle(MODEL), 128 if IS_V1 else 48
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
    balance = scheduler_option(enable_balance_scheduling=True)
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
        pytest.param("DP", "standard", marks=runs("data parallelism")),
        pytest.param("balance scheduler", "coupled", marks=runs("balance scheduler")),
        pytest.param("headless DP", "coupled", marks=on_v1),
        pytest.param("external DP", "standard", marks=runs("external DP")),
        pytest.param("nnodes", "coupled", marks=runs("several nodes")),
    ],
)
def test_ranks_and_nodes(tmp_path, layout, rule):
    speculation = drafting("deepseek_mtp")
    with cluster(tmp_path, nodes_of(layout), rule, speculation) as servers:
        deployment = OverHttp([server.url for server in servers], servers)
        shapes.assert_promises(deployment, MODEL, rule)
        if (layout, rule) == ("DP", "standard"):
            assert_exact(deployment)


@runs("LM-head TP")
@EXTENDED
def test_lm_head_tp_with_one_rank_idle_while_the_other_prefills(tmp_path):
    speculation, rule = drafting("deepseek_mtp"), "coupled"
    with cluster(tmp_path, [DP2 | ONE_FRONT_END | LM_HEAD_TP], rule, speculation) as servers:
        deployment = OverHttp([servers[0].url], servers)
        alone = deployment.complete(shapes.PROMPTS[3:], shapes.LENGTHS[3:], temperature=0)
        shapes.assert_same(alone, shapes.without_speculation(MODEL)[0][3:], MODEL)
        shapes.assert_promises(deployment, MODEL, rule)


@pytest.mark.parametrize(
    ("rule", "decode_side"),
    [
        pytest.param("coupled", {}, id="coupled"),
        pytest.param("standard", DP2 | ONE_FRONT_END | FULL, id="DP, graphs", marks=on_v1),
    ],
)
@runs("disaggregation", "recompute scheduler")
@EXTENDED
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
        shapes.assert_promises(deployment, MODEL, rule, tolerance=shapes.MLA_PREFILL)
        assert decode.metric("vllm:external_prefix_cache_hits_total") > len(shapes.PROMPTS[3])
        if rule == "standard":
            assert_exact(deployment)
        else:  # A decode node may also have to prefill for itself.
            by_itself = shapes.greedy(OverHttp([decode.url], [decode]))
            shapes.assert_same(by_itself, shapes.without_speculation(MODEL)[0], MODEL)


@EXTENDED
@pytest.mark.parametrize(
    ("schedule", "graphs", "method"),
    [
        pytest.param(BY_LOAD, FULL, "deepseek_mtp", id="graphs"),
        pytest.param("auto", {}, "deepseek_mtp", id="auto"),
        pytest.param(BY_LOAD, FULL, "dspark", id="DSpark", marks=on_v2),
    ],
)
def test_moe_ranks_share_a_draft_length(tmp_path, schedule, graphs, method):
    def complete(loads):
        """Each rank gets so many requests."""
        urls = [
            server.url for server, load in zip(servers, loads, strict=True) for _ in range(load)
        ]
        params = [{"max_tokens": 90 + 10 * index} for index in range(len(urls))]
        replies = OverHttp(urls, servers).complete(["abc"] * len(urls), params, temperature=0)
        for reply, request in zip(replies, params, strict=True):
            assert reply.tokens == expected[: request["max_tokens"]]

    with Engine(**model_args(MODEL)) as engine:
        (expected,) = engine.tokens(["abc"], temperature=0, max_tokens=140, ignore_eos=True)
    meeting = {"data_parallel_address": "127.0.0.1", "data_parallel_rpc_port": free_port()}
    watched = {"worker_cls": "tests.support.workers.StepLoggingWorker"}
    nodes = [DP2 | meeting | graphs | watched | {"data_parallel_rank": rank} for rank in (0, 1)]
    speculation = drafting(method, sampled=False)
    with cluster(tmp_path, nodes, "coupled", speculation, draft_len_schedule=schedule) as servers:
        for loads in ((3, 0), (1, 2), (0, 1), (3, 1)):
            complete(loads)
        steps = [re.findall(r"STEP (.*)", server.log_file.read_text()) for server in servers]
    counts = Counter(step for rank in steps for step in rank)
    mode = "FULL" if graphs else "NONE"
    lengths = {int(step[-1]) for step in counts if step.startswith(f"busy {mode}")}
    assert lengths >= {0, 1, 3} if schedule != "auto" else len(lengths) > 1, counts
    assert not graphs or any(counts[f"idle FULL {length}"] for length in (0, 1, 2)), counts
    assert sum(counts[step] for step in counts if mode in step) > 0.8 * counts.total(), counts


@EXTENDED
@pytest.mark.parametrize("options", [{}, {"draft_len_schedule": BY_LOAD}], ids=["K=3", "by load"])
def test_moe_ranks_replay_the_draw_only_while_one_of_them_needs_it(tmp_path, options):
    def replays(temperatures):
        """Each rank gets a request at its temperature, or none. Top-k makes all of them greedy."""
        before = [len(server.log_file.read_text()) for server in servers]
        asked = {s.url: t for s, t in zip(servers, temperatures, strict=True) if t is not None}
        params = [{"temperature": temperature, "top_k": 1} for temperature in asked.values()]
        replies = OverHttp([*asked], servers).complete(["abc"] * len(asked), params, max_tokens=40)
        assert [reply.tokens for reply in replies] == [expected] * len(asked)
        logs = (s.log_file.read_text()[start:] for s, start in zip(servers, before, strict=True))
        return [Counter(re.findall(r"REPLAY (\w+)", log)) for log in logs]

    with Engine(**model_args(MODEL)) as engine:
        (expected,) = engine.tokens(["abc"], temperature=0, max_tokens=40, ignore_eos=True)
    meeting = {"data_parallel_address": "127.0.0.1", "data_parallel_rpc_port": free_port()}
    watched = {"worker_cls": "tests.support.workers.DrawLoggingWorker"}
    nodes = [DP2 | meeting | FULL | watched | {"data_parallel_rank": rank} for rank in (0, 1)]
    speculation = drafting("deepseek_mtp", sampled=True)
    with cluster(tmp_path, nodes, "standard", speculation, **options) as servers:
        for temperatures in ((0, None), (0, 0), (None, 1), (0, 1), (0, None)):
            for rank in replays(temperatures):
                assert rank["draw" if 1 in temperatures else "argmax"] > 10, temperatures
                # The target's first replay comes before the drafter's first choice.
                assert 1 in temperatures or rank["draw"] <= 1, temperatures
        first, second = (re.findall(r"REPLAY (\w+)", s.log_file.read_text()) for s in servers)
    assert all(ours == theirs for ours, theirs in zip(first, second, strict=False))


@EXTENDED
def test_moe_ranks_serve_in_graphs_if_one_lacks_the_plugin(tmp_path):
    commands = []
    for index, node in enumerate(nodes_of("headless DP")):
        args = engine_args(
            **model_args(MODEL) | drafting("deepseek_mtp", sampled=False) | node | FULL
        )
        variables = {"ASCEND_SPEC": "0"} if index else {}
        commands.append((args.pop("model"), as_flags(args), tmp_path / f"{index}.log", variables))
    with serve_together(commands) as (server,):
        replies = OverHttp([server.url], [server]).complete(
            ["abc"] * 4, [{}] * 4, temperature=0, max_tokens=9
        )
    assert [len(reply.tokens) for reply in replies] == [9] * 4
    assert len({tuple(reply.tokens) for reply in replies}) == 1


def looked_up_and_accepted(server):
    found = re.findall(
        r'ascend_spec:accepted_tokens_total{.*"lookup"} (.*)',
        requests.get(f"{server.url}/metrics").text,
    )
    return sum(map(float, found))


@EXTENDED
@pytest.mark.parametrize(
    ("model", "options"),
    [
        pytest.param(MODEL, {"lookup_drafts": 3}, id="MLA"),
        pytest.param(MODEL, {"draft_len_schedule": "auto"}, id="MLA, auto"),
        pytest.param("moe_target", {"lookup_drafts": 3}, id="GQA", marks=on_v1),
    ],
)
def test_moe_ranks_make_the_same_passes_before_their_lookups(tmp_path, model, options):
    speculation = drafting("mtp", 5, False)
    if model != MODEL:
        speculation = {"speculative_config": speculating("eagle", 5)["speculative_config"]}
    with Engine(**model_args(model)) as engine:
        (expected,) = engine.tokens(["abc"], temperature=0, max_tokens=200, ignore_eos=True)
    meeting = {"data_parallel_address": "127.0.0.1", "data_parallel_rpc_port": free_port()}
    graphs = with_graphs("FULL_DECODE_ONLY", [6, 12])
    nodes = [DP2 | meeting | graphs | {"data_parallel_rank": rank} for rank in (0, 1)]
    with cluster(tmp_path, nodes, "coupled", speculation, model, **options) as servers:
        for ranks in ([0], [0, 1, 1], [1], [0, 1]):
            deployment = OverHttp([servers[rank].url for rank in ranks], servers)
            params = [{"max_tokens": 200 - 30 * index} for index in range(len(ranks))]
            replies = deployment.complete(["abc"] * len(ranks), params, temperature=0)
            assert [each.tokens for each in replies] == [
                expected[: p["max_tokens"]] for p in params
            ]
        assert all(map(looked_up_and_accepted, servers))


@EXTENDED
def test_lookup_on_a_decode_node_reads_the_prompt_that_another_node_prefilled(tmp_path):
    speculation = drafting("deepseek_mtp", 7)
    decode_side = connector(tmp_path, "kv_consumer") | RECOMPUTE | FULL
    nodes = [connector(tmp_path, "kv_producer"), decode_side]
    with (
        cluster(tmp_path, nodes, "coupled", speculation, lookup_drafts=4) as servers,
        proxy(*(server.url for server in servers)) as url,
    ):
        deployment, tolerance = OverHttp([url], servers[1:]), shapes.MLA_PREFILL
        (long,) = deployment.complete(["abc"], [{"max_tokens": 100}], temperature=0)
        before = looked_up_and_accepted(servers[1])
        # Too short to repeat itself, so only the prompt has its tokens.
        deployment.complete([[*b"abc", *long.tokens]], [{"max_tokens": 10}], temperature=0)
        assert looked_up_and_accepted(servers[1]) >= before + 4
        shapes.assert_promises(deployment, MODEL, "coupled", tolerance=tolerance)


@EXTENDED
def test_a_schedule_on_a_decode_node(tmp_path):
    speculation, schedule = drafting("deepseek_mtp"), {"1": 2, "4": 1}
    decode_side = connector(tmp_path, "kv_consumer") | RECOMPUTE | DP2 | ONE_FRONT_END | FULL
    nodes = [connector(tmp_path, "kv_producer"), decode_side]
    with (
        cluster(tmp_path, nodes, "coupled", speculation, draft_len_schedule=schedule) as servers,
        proxy(*(server.url for server in servers)) as url,
    ):
        deployment, tolerance = OverHttp([url], servers[1:]), shapes.MLA_PREFILL
        shapes.assert_promises(deployment, MODEL, "coupled", tolerance=tolerance)


@EXTENDED
def test_ranks_that_do_not_meet_each_verify_their_own_length_in_full_graphs(tmp_path):
    # On 0.35 the ranks of a MoE drafter always meet.
    speculation = drafting(
        "deepseek_mtp" if IS_V1 else "eagle3", sampled=False, enforce_eager=IS_V1
    )
    meeting = {"data_parallel_address": "127.0.0.1", "data_parallel_rpc_port": free_port()}
    decode_side = connector(tmp_path, "kv_consumer") | RECOMPUTE | DP2 | meeting | FULL
    decode_side["worker_cls"] = "tests.support.workers.Mc2Worker"
    nodes = [connector(tmp_path, "kv_producer")]
    nodes += [decode_side | {"data_parallel_rank": rank} for rank in (0, 1)]
    with Engine(**model_args(MODEL)) as engine:
        (expected,) = engine.tokens(["abc"], temperature=0, max_tokens=60, ignore_eos=True)
    with (
        cluster(tmp_path, nodes, "coupled", speculation, draft_len_schedule=BY_LOAD) as servers,
        proxy(servers[0].url, servers[1].url) as light,
        proxy(servers[0].url, servers[2].url) as heavy,
    ):
        for urls in ([light, heavy, heavy, heavy], [heavy, heavy]):
            deployment, params = OverHttp(urls, servers[1:]), [{"max_tokens": 60}] * len(urls)
            replies = deployment.complete(["abc"] * len(urls), params, temperature=0)
            assert [reply.tokens for reply in replies] == [expected] * len(urls)
        steps = [re.findall(r"STEP (.*)", server.log_file.read_text()) for server in servers[1:]]
    # Ranks that met would verify alike, or leave their graphs.
    together = Counter(zip(*map(reversed, steps), strict=False))
    assert together["busy FULL 3", "busy FULL 0"] > 3, together
    assert together["idle FULL 3", "busy FULL 1"] > 3, together


@EXTENDED
def test_dense_ranks_each_follow_the_schedule_and_show_it(tmp_path, oracle):
    options = {"draft_len_schedule": {"1": 2, "32": 1}}
    args = engine_args(**speculating("eagle3"), options=options, data_parallel_size=2)
    flags = as_flags({name: value for name, value in args.items() if name != "model"})
    with serve(args["model"], *flags, log_file=tmp_path / "log") as server:
        for rank in "01":
            body = {"model": server.model, "prompt": "abc", "temperature": 0, "max_tokens": 24}
            reply = server.client.completions.create(
                **body, extra_headers={"X-data-parallel-rank": rank}
            )
            assert reply.choices[0].text.encode() == bytes(oracle.greedy("abc"))
        metrics = requests.get(f"{server.url}/metrics").text
    for rank in "01":
        assert f'ascend_spec:draft_len{{engine="{rank}"}} 2.0' in metrics
        assert f'ascend_spec:sampled_drafts{{engine="{rank}"}} 1.0' in metrics
        labels = (
            f'backend="torch",engine="{rank}",rule="standard",version="{version("ascend-spec")}"'
        )
        assert f"ascend_spec:info{{{labels}}} 1.0" in metrics


@on_v1
def test_the_stock_recompute_scheduler_is_wrong_where_it_is_patched(tmp_path):
    args = model_args(MODEL) | drafting("mtp") | connector(tmp_path, "kv_consumer") | RECOMPUTE
    with Engine(**args, async_scheduling=True, env={"ASCEND_SPEC": "0"}) as engine:
        replies = shapes.greedy(shapes.InProcess(engine))
    gap = shapes.largest_gap(replies, shapes.without_speculation(MODEL)[0])
    assert (gap > shapes.FP32) == is_patched("recompute_padding"), gap


def another_build():
    from ascend_spec.hosts.scheduler import draft_controller

    if "--headless" in sys.argv:
        draft_controller.build_id = lambda: "0.1.0 (other)"


@EXTENDED
@pytest.mark.parametrize(
    ("env", "before", "cause", "said"),
    [
        ({"ASCEND_SPEC": "0"}, None, "no_plugin", "engine 1 runs without the plugin"),
        ({}, another_build, "other_build", "engine 1 has the build 0.1.0 (other)"),
    ],
    ids=["no plugin", "another build"],
)
def test_the_frontend_names_an_engine_that_is_unlike_it(tmp_path, env, before, cause, said):
    commands = []
    for index, node in enumerate(nodes_of("headless DP")):
        args = engine_args(**speculating("mtp") | node | {"enable_expert_parallel": False})
        log, variables = tmp_path / f"{index}.log", env if index else {}
        commands.append((args.pop("model"), as_flags(args), log, variables))
    with serve_together(commands, before=before) as (server,):
        differing = re.findall(
            r"engine_differs{(.*)} 1", requests.get(f"{server.url}/metrics").text
        )
    assert differing == [f'cause="{cause}",engine="1"']
    assert re.search(f"WARNING.*{re.escape(said)}", server.log_file.read_text())
