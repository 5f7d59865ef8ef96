"""What `qualify` concludes from given measurements, what it hides, and what it leaves behind."""

import json
import math
import os
import random
import re
import signal
import time

import pytest

from ascend_spec.tools.acceptance.counts import Counts
from ascend_spec.tools.audit.findings import Check, Findings
from ascend_spec.tools.launch.serve_command import ServeCommand
from ascend_spec.tools.qualify import render
from ascend_spec.tools.qualify.budget import OutOfTime, until
from ascend_spec.tools.qualify.ratios import SPEED, ratios
from ascend_spec.tools.qualify.results import PLAIN, PLUGIN, STOCK, GreedyReply, Results, Round, Run
from ascend_spec.tools.qualify.secrecy import Secrets
from ascend_spec.trial.process_group import process_group

TOP = {1: -0.6, 2: -0.8, 3: -4.0}  # Token 2 is a near-tie, and 3 is not.
SPECULATING = ["vllm", "serve", "m", "--speculative-config", "{}"]


def rounds(speed, count=12, noise=0.02, seed=0):
    draw = random.Random(f"{speed} {seed}")
    paces = [draw.lognormvariate(0, noise) / speed for _ in range(count)]
    return [Round(100, 100 * pace, [pace] * 4, Counts(10, 30, 15)) for pace in paces]


def replies(*last_tokens):
    tokens = [*last_tokens, *[1] * (32 - len(last_tokens))]
    return {i: GreedyReply([1] * 9 + [last], [TOP] * 10) for i, last in enumerate(tokens)}


def healthy():
    results = Results([1, 8], complete=True)
    for role, speed in ((PLAIN, 1), (STOCK, 1.5), (PLUGIN, 1.8)):
        by_size = {size: rounds(speed, seed=size) for size in (1, 8)}
        results.runs[role] = Run(
            True, 9, is_plugin_on=role == PLUGIN, greedy=replies(), rounds=by_size
        )
    checks = [Check("sampled ranks", "ok", "9,000 tokens")]
    results.audit = Findings("", checks, smallest_visible_bias=0.03, complete=True)
    return results


def change(role, **fields):
    return lambda results: vars(results.runs[role]).update(fields)


def audit(**fields):
    return lambda results: vars(results.audit).update(fields)


DEAD = {"started": False, "failure": "did not start (x)", "is_at_fault": True}
DEAD |= {"greedy": {}, "rounds": {}}
NEAR_TIES = {"greedy": replies(*[2] * 14)}
CASES = {
    "healthy": ([], "go", r"1.2. times the speed of the stock host"),
    "near-ties on both": (
        [change(STOCK, **NEAR_TIES), change(PLUGIN, **NEAR_TIES)],
        "go",
        "no wrong",
    ),
    "near-ties on ours": ([change(PLUGIN, **NEAR_TIES)], "no-go", "14 of 32 greedy replies differ"),
    "one wrong token": ([change(PLUGIN, greedy=replies(3))], "no-go", "1 of 32 .* a wrong token"),
    "an unlisted token": ([change(PLUGIN, greedy=replies(9))], "no-go", "a wrong token"),
    "noisy kernels": ([change(r, greedy=replies(3)) for r in (STOCK, PLUGIN)], "go", "no wrong"),
    "biased": ([audit(checks=[Check("", "biased", "")])], "no-go", "sampling is biased"),
    "a short audit": ([audit(smallest_visible_bias=0.2)], "inconclusive", "see a bias under 0.200"),
    "slow": ([change(PLUGIN, rounds={1: rounds(1.8), 8: rounds(1.2)})], "no-go", "concurrency 8"),
    "a noisy machine": (
        [change(PLUGIN, rounds=dict.fromkeys((1, 8), rounds(1.5, noise=0.4)))],
        "inconclusive",
        "may be too slow",
    ),
    "two rounds": ([change(STOCK, rounds={1: rounds(1, 2)})], "inconclusive", "under 3 rounds"),
    "ours dead": ([change(PLUGIN, **DEAD)], "no-go", "the plugin's server did not start"),
    "the stock host dead": ([change(STOCK, **DEAD)], "go", "the speed of no speculation"),
    "all dead": ([change(r, **DEAD) for r in (PLAIN, STOCK, PLUGIN)], "inconclusive", "not start"),
    "stepped aside": ([change(PLUGIN, is_plugin_on=False)], "no-go", "the plugin is off"),
    "the same server twice": ([change(STOCK, is_plugin_on=True)], "inconclusive", "its role"),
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
    assert re.match(f"verdict: {verdict}: .*{reason}", last_line)


def test_an_emulated_run_says_so_and_has_its_plots(tmp_path):
    results = healthy()
    results.emulated = True
    text = render.render(report := render.to_json(results))
    assert report["verdict"] == "go (emulated)"
    assert text.splitlines()[-1].startswith("verdict: go (emulated): ")
    (ratio,) = (r for r in report["ratios"] if (r["over"], r["concurrency"]) == (PLAIN, 8))
    scale, bar = (re.search(f"^{start}.*", text, re.M)[0] for start in (SPEED, f"{PLAIN}, at 8"))
    one, two = scale.index(" 1 ") + 1, scale.index(" 2 ") + 1
    assert bar.index("|") == one
    assert bar.rindex("o") == round(one + (two - one) * math.log2(ratio[SPEED][0]))
    render.save_plot(report, tmp_path / "plot.svg")
    assert "p99 latency" in (tmp_path / "plot.svg").read_text()


@pytest.mark.slow
def test_intervals_of_few_rounds_cover_the_truth():
    pairs = ((rounds(2, 4, 0.1, seed), rounds(1, 4, 0.1, seed)) for seed in range(60))
    found = [ratios(*pair)[SPEED] for pair in pairs]
    assert 0.88 <= sum(ratio.low < 2 < ratio.high for ratio in found) / len(found) < 1


def test_no_secret_is_shown():
    words = [
        "HF_TOKEN=hf_one111",
        "vllm",
        "serve",
        "https://me:two222@hub/m",
        "--api-key",
        "three333",
    ]
    words += ["--hf_token=four444", "--x", '{"secret_key": "five555", "bos_token_id": "kept77"}']
    command = ServeCommand.parse(words)
    secrets = Secrets(command, {"MY_PASSWORD": "six666", "PATH": "kept88"})
    shown = str(
        secrets.hidden_in({"a": [secrets.shown(command), " ".join(words), "six666 kept88"]})
    )
    assert not [
        n for n in ("one111", "two222", "three333", "four444", "five555", "six666") if n in shown
    ]
    assert all(kept in shown for kept in ("HF_TOKEN=...", "kept77", "kept88"))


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
        (["--url", "127.0.0.1:1"], "to compare it with"),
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
    result = cli(
        "qualify", "--url", canned.url, "--stock-url", second.url, "--prompts", save("Hush")
    )
    assert result.code == 1
    assert "the plugin's server answered a request with HTTP 500" in result.out.splitlines()[-1]
    assert not [word for word in ("Hush", "room") if word in result.out]
