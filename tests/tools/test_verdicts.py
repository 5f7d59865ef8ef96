"""Fleets, gates, comparisons and hints, on saved figures."""

from xml.etree import ElementTree

import pytest

from ascend_spec.tools.acceptance.counts import Counts
from ascend_spec.tools.acceptance.report import Report, Timing
from tests.support.canned_server import metrics_text

BROKEN, HEALTHY = (959, [60, 7, 0]), (1215, [920, 630, 333])
GATE = ["--expect", "0.75,0.5,0.25", "--tolerance", 0.4]


def undated(text):
    return "".join(line for line in text.splitlines(keepends=True) if "_created" not in line)


def report_of(per_position, **settings):
    return Report(
        "",
        Counts(1000, 3000, sum(per_position), tuple(per_position), requests=500),
        settings=settings,
    )


@pytest.mark.parametrize("gate", [GATE, ["--at-least", 0.4], ["--at-least", 1.5]])
@pytest.mark.parametrize("as_saved", [str, undated])
def test_a_broken_replica_fails_a_gate_that_the_total_passes(cli, save, as_saved, gate):
    pods = [metrics_text(*BROKEN), metrics_text(*HEALTHY).replace("1.7e+09", "1.8e+09")]
    broken, healthy = (save(as_saved(pod)) for pod in pods)
    result = cli("acceptance", "--from", broken, healthy, *gate, "--json")
    assert (result.code, result.json["num_drafts"]) == (1, 959 + 1215)
    assert [row["num_drafts"] for row in result.json["replicas"].values()] == [959, 1215]
    assert {miss.partition(":")[0] for miss in result.json["expectation_misses"]} == {str(broken)}
    assert f"The replica {broken} has a mean length of 1.07" in result.json["hints"][0]

    stored = cli("acceptance", "--from", save(result.out), *gate)
    assert (stored.code, str(healthy) in stored.out) == (1, True)


def test_each_engine_of_a_server_is_a_replica(cli, save):
    server = save(metrics_text(*HEALTHY) + metrics_text(*BROKEN, engine=1))
    result = cli("acceptance", "--from", server, *GATE)
    assert (result.code, f"FAIL: {server}, engine 1: token 0" in result.out) == (1, True)


def test_a_replica_fails_for_no_drafts_but_not_for_noise(cli, save):
    def code(*counts):
        files = save(metrics_text(*HEALTHY)), save(metrics_text(*counts))
        return cli("acceptance", "--from", *files, "--replicas", "--at-least", 0.7).code

    assert (code(10, [6, 4, 2]), code(0, [0, 0, 0])) == (0, 1)


@pytest.mark.parametrize("as_saved", [str, undated])
def test_snapshots_in_any_order(cli, save, as_saved):
    texts = [metrics_text(100 * n, [75 * n, 50 * n, 25 * n]) for n in (3, 1, 2)]
    report = cli("acceptance", "--from", *(save(as_saved(text)) for text in texts), "--json").json
    assert (report["num_drafts"], report["mean_acceptance_length"]) == (200, 2.5)
    assert any("--replicas" in note for note in report["notes"]) == (as_saved is undated)


@pytest.mark.parametrize(
    ("floor", "code"), [("0.5,0.2", 0), ("0.5,0.6", 1), ("2.5", 0), ("2.6", 1)]
)
def test_at_least_is_one_sided(cli, save, floor, code):
    assert (
        cli("acceptance", "--from", save(metrics_text(*HEALTHY)), "--at-least", floor).code == code
    )


def test_runs_are_compared_one_by_one_and_unlike_ones_are_named(cli, save, tmp_path):
    asked = {"model": "m", "prompts": "16", "temperature": 1.0}
    ours = save(report_of([750, 500, 250], **asked, plugin="0.1.0, block, triton"))
    stock = save(report_of([600, 300, 100], **asked, plugin="off"))
    other = save(report_of([750, 500, 250], **asked | {"model": "n", "top_p": 0.9}))
    plot = tmp_path / "plot.svg"
    report = cli(
        "acceptance", "--from", ours, "--compare", stock, other, "--json", "--plot", plot
    ).json
    assert [found["ratio"] for found in report["comparisons"]] == [1.25, 1]
    assert report["warnings"] == [
        f"{other} differs from this run in model: n and m.",
        f"{other} differs from this run in top_p: 0.9 and None.",
    ]
    assert "model: m; prompts: 16" in "".join(ElementTree.parse(plot).getroot().itertext())


def test_a_schedule_says_where_its_evidence_ends(cli, save):
    run = report_of([750, 500, 250])
    run.timings = [Timing(32, 1 / 1.8, run.counts)]
    baseline = save(Report("", timings=[Timing(32, 1.0, Counts())]))
    assert "No batch above 32" in cli("acceptance", "--from", save(run), "--baseline", baseline).out


@pytest.mark.parametrize(
    ("per_position", "temperature", "said"),
    [
        ([750, 500, 250], 1.0, None),
        ([0, 0, 0], 0, "doctor --weights"),
        ([800, 80, 10], 0, "after the first draft"),
        ([400, 160, 60], 0, None),
        ([400, 160, 60], 1.0, "--temperature 0 --json"),
    ],
)
def test_hints(cli, save, per_position, temperature, said):
    run = save(report_of(per_position, temperature=temperature))
    hints = cli("acceptance", "--from", run, "--json").json.get("hints", [])
    assert [said in hint for hint in hints] == [True] * bool(said)
