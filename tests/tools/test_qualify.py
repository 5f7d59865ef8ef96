"""What `qualify` concludes from given measurements, what it hides, and what it leaves behind."""

import json
import math
import os
import random
import re
import signal
import time

import pytest

from ascend_spec.tools.audit.findings import Check, Findings
from ascend_spec.tools.qualify import render
from ascend_spec.tools.qualify.budget import OutOfTime, until
from ascend_spec.tools.qualify.ratios import FIGURES, SPEED, ratio
from ascend_spec.tools.qualify.results import (
    PLAIN,
    PLUGIN,
    STOCK,
    Deployment,
    GreedyReply,
    Results,
    Round,
    Run,
)
from ascend_spec.tools.qualify.verdict import Judgement
from ascend_spec.trial.process_group import process_group

TOP = {1: -0.6, 2: -0.8, 3: -4.0}  # Token 2 is a near-tie, and 3 is not.
SPECULATING = ["vllm", "serve", "m", "--speculative-config", "{}"]


@pytest.fixture(autouse=True)
def _few_resamples(monkeypatch):
    monkeypatch.setattr("ascend_spec.tools.qualify.ratios._RESAMPLES", 50)


def rounds(speed, count=12, noise=0.02, seed=0):
    draw = random.Random(f"{speed} {seed}")
    paces = [draw.lognormvariate(0, noise) / speed for _ in range(count)]
    return [Round(100, 100 * pace, [pace] * 4, 10, 15) for pace in paces]


def replies(*last_tokens):
    tokens = [*last_tokens, *[1] * (12 - len(last_tokens))]
    return {str(i): GreedyReply([1] * 9 + [last], [TOP] * 10) for i, last in enumerate(tokens)}


def run_of(role, speed, sizes=(1, 8), count=12, **fields):
    length = 0 if role == PLAIN else 3
    deployment = Deployment(draft_length=length, passes=length)
    deployment.has_the_plugin = {"engine 0": role == PLUGIN}
    by_size = {size: rounds(speed, count, seed=size) for size in sizes}
    checks = [Check("sampled ranks", "ok", "9,000 tokens")]
    audit = Findings("", checks, smallest_visible_bias=0.03, complete=True)
    return Run(deployment, 9, greedy=replies(), rounds=by_size, audit=audit, **fields)


def healthy():
    speeds = {PLAIN: 1, STOCK: 1.5, PLUGIN: 1.8}
    runs = {role: [run_of(role, speed, sitting="one")] for role, speed in speeds.items()}
    return Results([1, 8], runs=runs, complete=True)


def change(role, **fields):
    return lambda results: vars(results.runs[role][0]).update(fields)


def deployed(role, **fields):
    return lambda results: vars(results.runs[role][0].deployment).update(fields)


def audit(**fields):
    return lambda results: vars(results.audit).update(fields)


def again(role, speed):
    return lambda results: results.runs[role].append(run_of(role, speed))


def speeds(role, *by_size):
    return change(role, rounds=dict(zip((1, 8), map(rounds, by_size), strict=True)))


DEAD = {"deployment": None, "failure": "did not start (x)", "is_at_fault": True}
DEAD |= {"greedy": {}, "rounds": {}, "audit": None}
NEAR_TIES = {"greedy": replies(*[2] * 10)}
IN_TURN = change(PLUGIN, sitting="another")
CASES = {
    "healthy": ([], "go", r"1.2. times the speed of the stock host"),
    "near-ties on both": ([change(r, **NEAR_TIES) for r in (STOCK, PLUGIN)], "go", "no wrong"),
    "near-ties on ours": ([change(PLUGIN, **NEAR_TIES)], "no-go", "10 of 12 greedy replies differ"),
    "one wrong token": ([change(PLUGIN, greedy=replies(3))], "no-go", "1 of 12 .* a wrong token"),
    "an unlisted token": ([change(PLUGIN, greedy=replies(9))], "no-go", "a wrong token"),
    "wrong on both": ([change(r, greedy=replies(3)) for r in (STOCK, PLUGIN)], "no-go", "wrong"),
    "NaN on ours alone": (
        [change(PLUGIN, greedy=replies() | {"0": GreedyReply([], [], True)})],
        "no-go",
        "met NaN",
    ),
    "the model's own NaN": ([change(PLUGIN, nan_requests=2)], "inconclusive", "NaN in 2 requests"),
    "biased": ([audit(checks=[Check("", "biased", "")])], "no-go", "sampling is biased"),
    "a short audit": ([audit(smallest_visible_bias=0.2)], "inconclusive", "see a bias under 0.200"),
    "slow": (
        [speeds(PLUGIN, 1.8, 1.2)],
        "no-go",
        "^at concurrency 8 the stock host is the fastest",
    ),
    "a loss": ([speeds(PLAIN, 4, 4)], "no-go", "1 no speculation is the fastest.*8 no speculation"),
    "a loss at one load": ([speeds(PLAIN, 1, 4)], "no-go", "^at concurrency 8 no speculation is"),
    "a gain within drift": ([IN_TURN], "inconclusive", "measure the stock host once more"),
    "a loss within drift": ([IN_TURN, speeds(STOCK, 2.2, 2.2)], "inconclusive", "once more"),
    "a gain beyond drift": ([IN_TURN, speeds(PLUGIN, 2.5, 2.5)], "go", "1.6"),
    "a confirmed gain": ([IN_TURN, again(STOCK, 1.51)], "go", "1.2"),
    "a confirmed loss": ([IN_TURN, speeds(STOCK, 2.2, 2.2), again(STOCK, 2.21)], "no-go", "0.8"),
    "a loss that was drift": (
        [IN_TURN, speeds(STOCK, 2.2, 2.2), again(STOCK, 1.8)],
        "inconclusive",
        "once more",
    ),
    "a noisy machine": (
        [change(PLUGIN, rounds=dict.fromkeys((1, 8), rounds(1.5, noise=0.4)))],
        "inconclusive",
        "may be a loss.$",
    ),
    "two rounds": ([change(STOCK, rounds={1: rounds(1, 2)})], "inconclusive", "under 3 rounds"),
    "ours dead": ([change(PLUGIN, **DEAD)], "no-go", "the plugin's server did not start"),
    "the stock host dead": ([change(STOCK, **DEAD)], "go", "the speed of no speculation"),
    "the stock host failed once": (
        [change(STOCK, failure="died", is_at_fault=True, rounds={})],
        "inconclusive",
        "stock host died, so measure it again",
    ),
    "and then did not": (
        [change(STOCK, failure="died", is_at_fault=True, rounds={}), again(STOCK, 4)],
        "no-go",
        "the stock host is the fastest",
    ),
    "all dead": ([change(r, **DEAD) for r in (PLAIN, STOCK, PLUGIN)], "inconclusive", "not start"),
    "stepped aside": ([deployed(PLUGIN, has_the_plugin={"": False})], "no-go", "the plugin is off"),
    "the Rust frontend": (
        [deployed(PLUGIN, has_the_plugin={"": False}, may_hide_the_plugin=True)],
        "inconclusive",
        "cannot tell",
    ),
    "the same server twice": ([deployed(STOCK, has_the_plugin={"": True})], "inconclusive", "role"),
    "looked-up drafts": ([deployed(PLUGIN, draft_length=7)], "go", "no wrong"),
    "unlike and slower": (
        [deployed(PLUGIN, has_a_proxy=True), speeds(PLUGIN, 0.1, 0.1)],
        "inconclusive",
        "differ in use of a proxy: True and False.*no verdict on speed",
    ),
    "another model": (
        [deployed(PLAIN, model="n"), change(PLUGIN, greedy=replies(3))],
        "inconclusive",
        "differ in model",
    ),
    "interrupted": (
        [lambda results: vars(results).update(complete=False)],
        "inconclusive",
        "finish",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_verdict(case):
    changes, verdict, reason = CASES[case]
    results = healthy()
    for apply in changes:
        apply(results)
    report = render.to_json(results)
    assert json.loads(json.dumps(report, allow_nan=False))["verdict"] == verdict
    last_line = render.render(report).splitlines()[-1]
    assert last_line.startswith(start := f"verdict: {verdict}: ")
    assert re.search(reason, last_line.removeprefix(start))


def test_an_emulated_run_says_so_and_has_its_plots(tmp_path):
    results = healthy()
    for deployment in results.deployments():
        deployment.emulated = True
    text = render.render(report := render.to_json(results))
    assert report["verdict"] == "go (emulated)"
    assert text.splitlines()[-1].startswith("verdict: go (emulated): ")
    assert "\\n" not in text
    (found,) = (r for r in report["ratios"] if (r["over"], r["concurrency"]) == (PLAIN, 8))
    scale, bar = (re.search(f"^{start}.*", text, re.M)[0] for start in (SPEED, f"{PLAIN}, at 8"))
    one, two = scale.index(" 1 ") + 1, scale.index(" 2 ") + 1
    assert bar.index("|") == one
    assert bar.rindex("o") == round(one + (two - one) * math.log2(found[SPEED][0]))
    render.save_plot(report, tmp_path / "plot.svg")
    assert "p99 latency" in (tmp_path / "plot.svg").read_text()


@pytest.mark.slow
def test_intervals_of_few_rounds_cover_the_truth():
    pairs = ((rounds(2, 4, 0.1, seed), rounds(1, 4, 0.1, seed)) for seed in range(60))
    found = [ratio(FIGURES[SPEED], [ours], [theirs]) for ours, theirs in pairs]
    assert 0.88 <= sum(each.low < 2 < each.high for each in found) / len(found) < 1


@pytest.mark.slow
@pytest.mark.parametrize("stock_starts", [1, 2])
def test_equal_servers_on_a_machine_that_wanders_are_rarely_refused(stock_starts):
    draw, verdicts = random.Random(0), []
    for _ in range(100):
        roles = {PLAIN: (0.3, 1), STOCK: (1, stock_starts), PLUGIN: (1, 1)}
        runs = {
            role: [run_of(role, speed * draw.uniform(0.8, 1.2), [1], 4) for _ in range(count)]
            for role, (speed, count) in roles.items()
        }
        verdicts.append(Judgement(Results([1], runs=runs, complete=True)).verdict()[0])
    assert verdicts.count("no-go") <= 3


@pytest.mark.parametrize("ending", [OutOfTime, KeyboardInterrupt])
def test_a_child_that_outlives_its_server_is_ended(tmp_path, ending):
    log, words = tmp_path / "log", ["sh", "-c", "trap '' TERM; sleep 60 & echo $!"]

    def run():
        with log.open("wb") as file, process_group(words, file):
            while not log.read_text():
                time.sleep(0.01)
            with until(time.monotonic() + 0.05):
                time.sleep(5) if ending is OutOfTime else signal.default_int_handler(2, None)

    with pytest.raises(ending):
        run()
    with pytest.raises(ProcessLookupError):
        os.kill(int(log.read_text()), 0)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ([], "give a `vllm serve` command"),
        (["--url", "127.0.0.1:1"], "needs three servers"),
        (["--url", "127.0.0.1:1", "--stock-url", "127.0.0.1:1"], "needs three servers"),
        (["--from", "a", "--minutes", "1"], "--minutes has no effect with --from"),
        (["vllm", "serve", "m"], "does not speculate"),
        ([*SPECULATING, "--nnodes", "2"], "with --nnodes this is one part"),
        ([*SPECULATING, "-dpn", "1"], "with --data-parallel-rank this"),
        (["missing.sh"], "There is no file 'missing.sh'"),
    ],
)
def test_what_it_cannot_run(cli, monkeypatch, words, said):
    monkeypatch.setattr("ascend_spec.tools.cli.qualify.use_npu_or_emulator", lambda args: None)
    result = cli("qualify", *words)
    assert (result.code, result.out) == (2, "")
    assert said in result.complaint


def test_what_a_server_says_of_a_prompt_stays_out(cli, canned, second, save):
    canned.on_request = second.on_request = lambda state: 500
    others = ["--stock-url", second.url, "--no-speculation-url", second.url]
    result = cli("qualify", "--url", canned.url, *others, "--prompts", save("Hush"))
    assert result.code == 1
    assert "the plugin's server answered a request with HTTP 500" in result.out.splitlines()[-1]
    assert not [word for word in ("Hush", "room") if word in result.out]
