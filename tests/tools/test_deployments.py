"""`qualify`, `doctor` and `tune` on deployments that are running, one at a time."""

import gzip
import itertools
import json
import re
from pathlib import Path

import pytest

from ascend_spec.policy.traffic import TIMED_METRICS
from ascend_spec.tools import ToolError
from ascend_spec.tools.cli import main
from ascend_spec.tools.client import Client, TargetGaveNan
from tests.support.toy_deployment import LIKELIEST, toy_deployment

pytestmark = pytest.mark.usefixtures("few_requests")
STOCK, PLAIN = {"plugins": (False,)}, {"plugins": (False,), "length": 0}
STORED = Path(__file__).with_name("measurements_format_1.json")


@pytest.fixture(scope="module")
def few_requests():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ascend_spec.tools.qualify.session._MOST_ROUNDS", 3)
        patch.setattr("ascend_spec.tools.qualify.examination._AUDIT_TOKENS", 4000)
        patch.setattr("ascend_spec.tools.qualify.ratios._RESAMPLES", 20)
        yield


@pytest.fixture(scope="module")
def measure(tmp_path_factory, few_requests):
    folder, numbers = tmp_path_factory.mktemp("measured"), itertools.count()
    (folder / "prompts").write_text("Hush one\nHush two\nHush three\n")

    def run(*flags, **fields):
        path = folder / f"{next(numbers)}.json"
        with toy_deployment(**fields) as toy:
            words = ["--prompts", folder / "prompts", "--concurrency", 1, "--save", path, *flags]
            assert main(["qualify", "--url", f"{toy.url}/?token=Hush", *map(str, words)]) == 0
        return path

    return run


@pytest.fixture(scope="module")
def files(measure):
    return {"plugin": measure(), "stock": measure(**STOCK), "plain": measure(**PLAIN)}


@pytest.fixture
def judge(cli, capsys, files):
    def run(*more, **replaced):
        capsys.readouterr()
        return cli("qualify", "--json", "--from", *filter(None, (files | replaced).values()), *more)

    return run


def test_three_files_find_their_roles_and_hold_no_text(files, judge):
    report = judge().json
    assert report["greedy_agreement"]["plugin"]["tokens"] == 3 * 64
    assert (report["audit"]["verdict"], len(report["ratios"])) == ("unbiased", 2)
    assert list(report["servers"]) == ["plugin", "stock host", "no speculation"]
    assert not [
        path for path in files.values() if re.search(rf"Hush|\b{LIKELIEST}\b", path.read_text())
    ]


@pytest.mark.parametrize(
    ("fields", "code", "said"),
    [
        ({"fault": "cut"}, 1, "3 of 3 greedy replies are cut short"),
        ({"fault": "short"}, 1, "replies have 0.50 times the length"),
        ({"fault": "biased"}, 1, "sampling is biased"),
        ({"plugins": (True, False)}, 1, "the plugin is off in engine 1"),
        ({"length": 6}, 3, "differ in K: 6 and 3; so there is no verdict on speed"),
        ({"root": "/a/m-w8a8"}, 3, "differ in model: m-w8a8 and m"),
        ({"root": "/b/m", "fault": "cut"}, 1, "cut short"),
        ({"fault": "nan"}, None, "the target model's logits held NaN"),
    ],
)
def test_a_planted_fault_is_named(measure, judge, fields, code, said):
    result = judge(plugin=measure(**fields))
    assert said in result.json["reason"]
    assert result.code == code if code else result.code in (1, 3)


def test_a_wrong_token_is_wrong_on_both_sides(measure, judge):
    result = judge(plugin=measure(fault="wrong"), stock=measure(fault="wrong", **STOCK))
    assert (result.code, "have a wrong token" in result.json["reason"]) == (1, True)
    assert any(note.startswith("On the stock host, 3 of 3") for note in result.json["notes"])


def test_the_rust_frontend_is_not_taken_for_the_stock_host(cli, measure, judge, tmp_path):
    rust = {"frontend": "", **STOCK}
    with toy_deployment(**rust) as toy:
        for words in (["qualify", "--save", tmp_path / "a"], ["doctor"]):
            assert "cannot tell" in cli(*words, "--url", toy.url).complaint
    assert "plugin is off" not in judge(plugin=measure("--role", "plugin", **rust)).json["reason"]


def test_what_is_missing_or_unlike_is_named(measure, judge, files, save):
    assert "no measurement of the stock host" in judge(stock=None).complaint
    assert "differ in max_tokens: 128 and 9" in judge(measure("--max-tokens", 9)).complaint
    text = files["stock"].read_text()
    for damaged, said in [
        (text[:-9], "not whole JSON"),
        (text.replace('"format_version": 1', '"format_version": 2'), "a newer ascend-spec"),
        (text.replace('"rounds": {"1": [[', '"rounds": {"1": [[-'), "damaged at runs.stock host"),
        ("[]", "not written by"),
    ]:
        assert said in judge(stock=save(damaged)).complaint


def test_a_copy_is_no_second_measurement(judge, files, save, tmp_path):
    (packed := tmp_path / "a.gz").write_bytes(gzip.compress(files["stock"].read_bytes()))
    report = judge(packed, save(files["stock"].read_text(), "utf-16")).json
    assert (report["servers"]["stock host"]["measurements"], report["ratios"]) == (
        1,
        judge().json["ratios"],
    )


def test_a_node_that_the_proxy_does_not_use_is_not_measured(cli, tmp_path):
    with toy_deployment(**STOCK) as proxy, toy_deployment() as idle:
        urls = f"{proxy.url},{idle.url}"
        result = cli("qualify", "--url", urls, "--concurrency", 1, "--save", tmp_path / "a")
        assert (result.code, "its counters show 0 of the" in result.complaint) == (2, True)
        assert f"it is off in server {proxy.url}" in cli("doctor", "--url", urls).out


def test_nan_is_named_although_a_proxy_drops_the_error(canned):
    with toy_deployment() as node:

        def fail(state):
            node.series = 'ascend_spec:failed_requests_total{cause="nan"} 1.0'
            return 200  # With a body that is no stream.

        canned.on_request, client = fail, Client(f"{canned.url},{node.url}", 5)
        for expected in (TargetGaveNan, ToolError):
            with pytest.raises(ToolError) as caught:
                list(client.stream("/v1/chat/completions", {}))
            assert caught.type is expected


def test_a_saved_file_is_never_replaced(cli, files):
    assert (
        "a new file" in cli("qualify", "--url", "127.0.0.1:1", "--save", files["plain"]).complaint
    )


def test_the_first_stored_format_opens(cli):
    report = cli("qualify", "--json", "--from", STORED).json
    assert (report["verdict"], report["greedy_agreement"]["plugin"]["replies"]) == ("go", 12)


def test_too_few_minutes_stop_it_at_once(cli, tmp_path, monkeypatch):
    clock = itertools.count()
    monkeypatch.setattr(
        "ascend_spec.tools.qualify.session.time.monotonic", lambda: 1e9 + 5 * next(clock)
    )
    with toy_deployment(**PLAIN) as toy:
        result = cli("qualify", "--url", toy.url, "--save", tmp_path / "a", "--minutes", 0.5)
    assert re.search(r"do not fit in --minutes 0.5. They need about --minutes \d", result.complaint)


def test_doctor_names_each_engine_that_is_off_or_fell_back(cli):
    fell = 'ascend_spec:fallback{engine="0",part="kernels"} 1'
    with toy_deployment() as good, toy_deployment(plugins=(True, False), series=fell) as bad:
        assert {
            f["outcome"] for f in cli("doctor", "--json", "--url", good.url).json["findings"]
        } == {"ok"}
        result = cli("doctor", "--url", good.url, bad.url)
        assert result.code == 1
        assert f"it is off in server {bad.url}, engine 1." in result.out
        assert f"in server {bad.url}, engine 0, the Triton kernels failed" in result.out
        good.series = 'ascend_spec:engine_differs{engine="0",cause="other_build"} 1'
        assert "Install one build" in cli("doctor", "--url", good.url).out


def test_each_tool_takes_a_proxy_and_names_an_engine_without_the_plugin(cli, save):
    with toy_deployment(**PLAIN) as proxy, toy_deployment(plugins=(True, False)) as node:
        node.replies, urls = 5, f"{proxy.url},{node.url}"
        assert "without the plugin: engine 1" in cli("audit", "--url", urls, "--tokens", 50).out
        assert proxy.replies == 2
        for source in (["--url", node.url], ["--from", save(node.metrics())]):
            assert "engine 1 runs without the plugin" in cli("acceptance", *source).out
        assert "off in engine 1" in cli("tune", "--url", urls).complaint


def test_a_short_audit_does_not_pass(cli):
    with toy_deployment(fault="biased") as toy:
        assert cli("audit", "--url", toy.url, "--tokens", 96).code == 3


def test_tune_reads_what_auto_chose_at_each_load(cli, monkeypatch):
    monkeypatch.setattr("ascend_spec.tools.tune.deployment._READINGS", 4)
    readings = itertools.count(-2)  # Two come before the first load, and each load has five.

    def series():
        now = max(next(readings), 0)
        steps = {"3+4": (1, min(now, 4)), "2": (4, max(now - 5, 0))}
        return "\n".join(
            f'{name}_total{{engine="0",shape="{shape}"}} {150 * count * amount}'
            for shape, (batch, count) in steps.items()
            for name, amount in zip(TIMED_METRICS, (1, batch, 2 * batch, 0.01), strict=True)
        )

    with toy_deployment(length=7) as toy:
        assert '"auto". Start it with that' in cli("tune", "--url", toy.url).complaint
        toy.schedule, toy.series = "auto", series
        report = cli(
            "tune", "--json", "--url", toy.url, "--concurrency", "1,4", "--seconds", 1
        ).json
    speculative, additional = map(json.loads, re.findall("'(.*?)'", report["flags"]))
    assert speculative == {"method": "mtp", "num_speculative_tokens": 7}
    assert additional["ascend_spec"] == {"lookup_drafts": 4, "draft_len_schedule": {"1": 7, "4": 2}}
    assert [row["tokens_per_second"][0] for row in report["rows"]] == pytest.approx([200, 800])
