"""`ascend-spec acceptance --from`: reading, judging and showing saved figures."""

import json
from importlib.metadata import version
from pathlib import Path
from xml.etree import ElementTree

import pytest

from ascend_spec.tools.acceptance.counts import Counts
from ascend_spec.tools.acceptance.report import Report, Timing
from tests.support.canned_server import metrics_text

PER_POSITION = [271, 175, 118]
METRICS = metrics_text(437, PER_POSITION, 1000)
LOG = (
    "\x1b[0;36m(APIServer pid=1)\x1b[0m INFO SpecDecoding metrics: Mean acceptance "
    "length: 2.29, Accepted throughput: 56.40 tokens/s, Drafted throughput: 131.10 tokens/s, "
    "Accepted: 564 tokens, Drafted: 1311 tokens, {}Per-position acceptance rate: 0.620, 0.400, "
    "0.270, Avg Draft acceptance rate: 43.0%\n"
)
BENCH = {
    "total_output_tokens": 1000,
    "spec_decode_acceptance_rate": 43.02,
    "spec_decode_num_drafts": 437,
    "spec_decode_draft_tokens": 1311,
    "spec_decode_accepted_tokens": 564,
    "spec_decode_per_position_acceptance_rates": [count / 437 for count in PER_POSITION],
}
SOURCES = {
    "metrics": METRICS,
    "two engines": metrics_text(400, [250, 160, 110], 900) + metrics_text(37, [21, 15, 8], 100, 1),
    "log": "starting\n" + LOG.format(""),
    "log of 0.35": LOG.format("Verified: 1311 tokens, "),
    "log from a web console": LOG.format("").replace(" ", "\N{NO-BREAK SPACE}"),
    "benchmark": json.dumps(BENCH),
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("source", SOURCES)
def test_every_source_gives_the_report_that_users_know(cli, save, source, encoding):
    result = cli("acceptance", "--from", save(SOURCES[source], encoding))
    assert result.code == 0
    assert [line for line in result.out.splitlines()[1:10] if "---" not in line] == [
        f"total_num_output_tokens: {'unknown' if 'log' in source else 1000}",
        "num_drafts: 437",
        "num_draft_tokens: 1311",
        "num_accepted_tokens: 564",
        "mean acceptance length: 2.29",
        "acceptance at token 0: 0.62",
        "acceptance at token 1: 0.40",
        "acceptance at token 2: 0.27",
    ]


def test_a_log_that_was_rotated_by_truncation(cli, save):
    result = cli("acceptance", "--from", save("\0" * 4096 + LOG.format("")), "--json")
    assert result.json["num_drafts"] == 437


def test_rates_and_intervals(cli, save):
    report = cli("acceptance", "--from", save(metrics_text(2, [1, 1, 1], 5)), "--json").json
    assert report["mean_acceptance_length"] == 2.5
    assert report["acceptance_per_position"] == [0.5, 0.5, 0.5]
    assert report["conditional_acceptance_per_position"] == [0.5, 1, 1]
    assert report["acceptance_intervals"][0] == pytest.approx([0.0546, 0.9454], abs=1e-4)


def test_snapshots_give_their_change_and_survive_a_reset_of_one_engine(cli, save):
    snapshots = [
        metrics_text(100, [50]) + metrics_text(100, [50], engine=1),
        metrics_text(130, [70]) + metrics_text(10, [4], engine=1),
    ]
    report = cli("acceptance", "--from", *map(save, snapshots), "--json").json
    assert (report["num_drafts"], report["num_accepted_tokens"]) == (40, 24)
    assert "reset" in report["notes"][0]


@pytest.mark.parametrize(
    ("expected", "code"), [("0.62,0.40,0.27", 0), ("0.62,0.47", 1), ("0.62,0.4,0.27,0.1", 1)]
)
def test_expect_is_a_gate(cli, save, expected, code):
    result = cli("acceptance", "--from", save(METRICS), "--expect", expected, "--tolerance", 0.06)
    assert result.code == code
    assert ("FAIL" if code else "PASS") in result.out


def test_the_speed_up_and_a_schedule_to_paste(cli, save):
    counts = Counts(100, 300, 130, (80, 40, 10))
    # A plain step takes 10 ms, and each draft adds 0.2, 4 and 9 ms.
    timings = [
        Timing(size, (10 + 3 * cost) / 2.3, counts) for size, cost in ((1, 0.2), (8, 4), (64, 9))
    ]
    run = save(Report("run", counts, timings=timings, emulated=True))
    plain = [
        {"total_output_tokens": 9, "max_concurrency": size, "mean_tpot_ms": 10_000}
        for size in (1, 8, 64)
    ]
    baseline = save("\n".join(map(json.dumps, plain)))
    report = cli("acceptance", "--from", run, "--baseline", baseline, "--json").json
    assert [row["speedup"] for row in report["speedups"]] == pytest.approx(
        [23 / 10.6, 23 / 22, 23 / 37]
    )
    assert report["draft_len_schedule"] == {"1": 3, "8": 1, "64": 0}
    text = cli("acceptance", "--from", run, "--baseline", baseline).out
    assert """'{"ascend_spec": {"draft_len_schedule": {"1": 3, "8": 1, "64": 0}}}'""" in text
    assert "emulator" in text

    refused = cli("acceptance", "--from", run, "--baseline", run)
    assert (refused.code, "num_drafts: 100" in refused.out) == (2, True)


def test_text_from_files_stays_text(cli, save, tmp_path):
    report = Report("run")
    for name in ("$\\frac{5$ <b>&", "\x1b[31mred\nline"):
        report.add(Counts(10, 20, 8, (6, 2)), name)
    result = cli("acceptance", "--from", save(report), "--plot", tmp_path / "plot.svg")
    assert "\\x1b[31mred\\nline" in result.out
    assert "$\\frac{5$ <b>&" in ElementTree.parse(tmp_path / "plot.svg").getroot().itertext()
    cli(
        "acceptance",
        "--from",
        save(report),
        "--compare",
        save(METRICS),
        "--plot",
        tmp_path / "plot.PNG",
    )
    assert (tmp_path / "plot.PNG").read_bytes().startswith(b"\x89PNG")


def test_a_report_of_format_1_opens_whole(cli):
    stored = Path(__file__).with_name("report_format_1.json")

    def read(text):  # Intervals are worked out again from the counts.
        return json.loads(text, object_hook=lambda d: {k: d[k] for k in d if "interval" not in k})

    report, original = (
        read(cli("acceptance", "--from", stored, "--json").out),
        read(stored.read_text()),
    )
    assert (report.pop("source"), report.pop("build")) == (str(stored), version("ascend-spec"))
    assert report == {name: value for name, value in original.items() if name != "source"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("vllm:num_requests_running 0", "no speculative decoding figures"),
        ("a\nvllm:spec_decode_num_drafts_total{x", "line 2: not a Prometheus counter"),
        ('{"format_version": 2}', "needs a newer ascend-spec"),
        ('{"format_version": "1"}', "must be a number, got '1'"),
        ('{"other": 1}', "no 'total_output_tokens'"),
        (metrics_text(0, [0]), "made no drafts"),
        (LOG[:150], "no whole"),
    ],
)
def test_a_file_without_figures(cli, save, content, message):
    result = cli("acceptance", "--from", save(content))
    assert (result.code, result.out) == (2, "")
    assert message in result.complaint
