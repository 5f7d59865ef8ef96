"""Figures as users paste and pipe them. Each holds 200 drafts of a mean length of 2.5."""

import gzip
import json
import subprocess
import sys
import textwrap
import tracemalloc

import pytest

from ascend_spec.tools.acceptance.counts import Counts
from ascend_spec.tools.acceptance.report import Report
from tests.support.canned_server import metrics_text

METRICS = metrics_text(200, [150, 100, 50], 500)
LINE_OF_2025 = (
    "INFO 06-01 12:00:00 [metrics.py:86] SpecDecoding metrics: Draft acceptance rate: 50.0%, Mean "
    "acceptance length: 2.50, Accepted: 300 tokens, Drafted: 600 tokens, Per-position acceptance "
    "rate: 0.750, 0.500, 0.250"
)
EXAMPLE_SCRIPT = """\
total_num_output_tokens: 500
num_drafts: 200
num_draft_tokens: 600
num_accepted_tokens: 300
mean acceptance length: 2.50
acceptance at token 0: 0.75
acceptance at token 1: 0.50
acceptance at token 2: 0.25
"""
BENCH_CONSOLE = """\
Maximum request concurrency:             4
Total generated tokens:                  500
Mean TPOT (ms):                          20.00
Acceptance length:                       2.50
Drafts:                                  200
Draft tokens:                            600
Accepted tokens:                         300
Per-position acceptance (%):
  Position 0:                            75.00
  Position 1:                            50.00
  Position 2:                            25.00
"""
FORMS = {
    "the line of 2025": f"{LINE_OF_2025}\n0.5 of the next line\n",
    "wrapped by a terminal": "\n".join(LINE_OF_2025[i : i + 70] for i in range(0, 280, 70)),
    "quoted in a thread": textwrap.indent(textwrap.fill(LINE_OF_2025, 50), "> "),
    "coloured": LINE_OF_2025.replace("Accepted:", "\x1b[1;32mAccepted\x1b[0m:"),
    "a container's": json.dumps({"log": "start\n"}) + "\n" + json.dumps({"log": LINE_OF_2025}),
    "behind a progress bar": "\r" * 40_000 + LINE_OF_2025,
    "the example script": f"{LINE_OF_2025}\n{EXAMPLE_SCRIPT}",
    "vllm bench serve": BENCH_CONSOLE,
    "metrics": METRICS,
}
SAVINGS = {
    "plain": str.encode,
    "gzip": lambda text: gzip.compress(text.encode()),
    "PowerShell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
}
COMMAND = [sys.executable, "-m", "ascend_spec.tools.cli", "acceptance", "--from"]


def figures(report):
    return report["num_drafts"], report["num_accepted_tokens_per_position"]


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize("form", FORMS)
def test_each_form(cli, tmp_path, form, saving):
    (path := tmp_path / "saved").write_bytes(SAVINGS[saving](FORMS[form]))
    report = cli("acceptance", "--from", path, "--json").json
    assert (*figures(report), report["mean_acceptance_length"]) == (200, [150, 100, 50], 2.5)


def test_our_own_text_is_read_back(cli, save):
    printed = cli("acceptance", "--from", save(METRICS)).out
    assert figures(cli("acceptance", "--from", save(printed), "--json").json) == (
        200,
        [150, 100, 50],
    )


def test_a_pipe_in_and_a_closed_pipe_out():
    piped = subprocess.run(
        [*COMMAND, "-", "--json"], input=METRICS.encode(), capture_output=True, check=True
    )
    assert figures(json.loads(piped.stdout)) == (200, [150, 100, 50])
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*COMMAND, "-"], **pipes) as process:
        process.stdout.close()
        process.stdin.write(METRICS.encode())
        process.stdin.close()
        assert process.stderr.read() == b"ascend-spec: the output was closed before its end.\n"
    assert process.returncode == 2


@pytest.mark.slow
def test_a_long_log_is_not_kept(cli, save):
    path = save((LINE_OF_2025 + "\n" + ("x" * 999 + "\n") * 300) * 100)
    tracemalloc.start()
    report = cli("acceptance", "--from", path, "--json").json
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert report["num_drafts"] == 20_000
    assert peak < path.stat().st_size / 10


@pytest.mark.parametrize("error", [MemoryError(), ZeroDivisionError("two\nlines")])
def test_any_failure_is_one_line(cli, monkeypatch, error):
    def fail(*args):
        raise error

    monkeypatch.setattr("ascend_spec.tools.cli.acceptance.read_saved", fail)
    result = cli("acceptance", "--from", "any")
    assert (result.code, result.err.count("\n")) == (2, 1)


def grep(word):
    return "".join(line for line in METRICS.splitlines(keepends=True) if word in line)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (grep("num_draft"), "counter vllm:spec_decode_num_accepted_tokens_total is missing"),
        (grep("accepted"), "counter vllm:spec_decode_num_drafts_total is missing"),
        (EXAMPLE_SCRIPT.replace("num_draft_tokens", "x"), "lacks its number of draft tokens"),
        (EXAMPLE_SCRIPT.replace("tokens: 300", "tokens: 900"), "more than were drafted"),
        (metrics_text(200, [100, 150]), "more drafts are accepted at a position than got there"),
        (LINE_OF_2025.removesuffix(", 0.250"), "no whole"),
    ],
)
def test_figures_that_cannot_be_right_are_not_printed(cli, save, content, message):
    result = cli("acceptance", "--from", save(content))
    assert (result.code, result.out) == (2, "")
    assert message in result.complaint


def test_no_interval_passes_the_longest_draft(cli, save):
    by_prompt = {str(name): (9, 9 if name else 1) for name in range(5)}
    run = Report("", Counts(45, 45, 37, (37,), by_prompt=by_prompt))
    report = cli("acceptance", "--from", save(run), "--json").json
    assert report["mean_acceptance_length_interval"][1] == 2
