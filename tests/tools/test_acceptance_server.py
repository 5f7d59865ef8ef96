"""`ascend-spec acceptance --url` against a server that misbehaves."""

import json
import os
import signal
import time

import pytest

from tests.support.canned_server import metrics_text
from tests.support.server import free_port


def test_categories_and_the_key(cli, canned, monkeypatch):
    canned.key = "secret"
    monkeypatch.setenv("VLLM_API_KEY", "secret")
    result = cli("acceptance", "--url", f"{canned.url}/v1/", "--temperature", 0.7, "--json")
    assert (result.json["num_drafts"], result.json["total_num_output_tokens"]) == (160, 288)
    assert [counts["num_drafts"] for counts in result.json["categories"].values()] == [40] * 4
    assert not result.json["notes"]
    assert canned.bodies[0]["temperature"] == 0.7
    assert "secret" not in result.out + result.err


@pytest.mark.parametrize(("replies", "note"), [(20, "Other traffic"), (0, "were reset")])
def test_other_traffic_and_a_restart_are_noticed(cli, canned, replies, note):
    def interfere(state):
        if len(state.bodies) == 9:
            state.replies = replies

    canned.on_request = interfere
    result = cli("acceptance", "--url", canned.url, "--concurrency", 1)
    assert result.code == 0
    assert note in result.out


@pytest.mark.parametrize("command", ["acceptance", "audit"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"key": "secret"}, "401: set VLLM_API_KEY"),
        ({"on_request": lambda state: 429}, "429: too many requests"),
        ({"on_request": lambda state: 400}, "400: no room"),
        ({"on_request": lambda state: time.sleep(0.5)}, "did not answer within 0.2 s"),
        ({"speculates": False}, "does not speculate"),
        ({"url": f"127.0.0.1:{free_port()}"}, "cannot reach"),
    ],
)
def test_one_clear_line(cli, canned, command, change, message):
    vars(canned).update(change)
    result = cli(command, "--url", canned.url, "--timeout", 0.2, "--concurrency", 1)
    assert (result.code, result.out) == (2, "")
    assert message in result.complaint


def press_ctrl_c(number=signal.SIGINT):
    os.kill(os.getpid(), number)
    time.sleep(0.2)
    return 500


def terminate():
    return press_ctrl_c(signal.SIGTERM)


@pytest.mark.parametrize(
    ("mishap", "code"), [(lambda: 429, 2), (press_ctrl_c, 130), (terminate, 130)]
)
def test_finished_work_is_still_reported(cli, canned, mishap, code):
    canned.on_request = lambda state: state.replies == 6 and len(state.bodies) == 7 and mishap()
    canned.on_metrics = lambda state: len(state.bodies) > 6 and metrics_text(60, [36, 12], 108)
    result = cli("acceptance", "--url", canned.url, "--concurrency", 1, "--json")
    assert result.code == code
    assert (result.json["num_drafts"], result.json["complete"]) == (60, False)
    assert result.complaint


def test_watch_alarms_on_a_collapse_and_not_before(cli, canned):
    accepted = iter([600, 1190, 1800, 2380, 2480])

    def poll(state):
        state.replies += 1
        return state.replies > 1 and metrics_text(1000 * (state.replies - 1), [next(accepted)])

    canned.on_metrics = poll
    result = cli("acceptance", "--url", canned.url, "--watch", "--interval", 0.01)
    assert (result.code, canned.replies, canned.bodies) == (1, 6, [])
    assert "ALARM: acceptance collapsed: the mean length is 1.10" in result.complaint


def test_watch_follows_each_of_a_fleet(cli, canned, second):
    def counting(rate):
        def poll(state):
            state.replies += 1
            return metrics_text(1000 * state.replies, [rate * state.replies])

        return poll

    canned.on_metrics, second.on_metrics = counting(700), counting(200)
    result = cli("acceptance", "--url", canned.url, second.url, "--watch", "--interval", 0.01)
    assert result.code == 1
    assert f"collapsed on {second.url}: the mean length is 1.20" in result.complaint


def test_each_of_a_fleet_gets_the_same_requests(cli, canned, second, tmp_path):
    records = [{"prompt": str(i), "category": i % 2, "top_p": 0.5, "top_k": 9} for i in range(20)]
    records[0] |= {"category": "tools", "system": "s", "tools": [{"name": "f"}], "max_tokens": 5}
    (path := tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, records)))
    flags = ["--prompts", path, "--num-prompts", 5, "--seed", 7, "--top-p", 0.9, "--concurrency", 1]
    result = cli("acceptance", "--url", canned.url, "--url", second.url, *flags, "--json")
    assert [row["num_drafts"] for row in result.json["replicas"].values()] == [50, 50]
    assert [row["num_drafts"] for row in result.json["categories"].values()] == [40, 40, 20]
    assert canned.bodies == second.bodies
    assert sorted(body["seed"] for body in canned.bodies) == [7, 8, 9, 10, 11]
    last = canned.bodies[-1]
    assert (last["top_p"], last["top_k"], last["max_tokens"]) == (0.9, 9, 5)
    assert (last["messages"][0]["content"], last["tools"][0]["function"]) == ("s", {"name": "f"})
    assert result.json["settings"].items() >= {"model": "m", "top_p": 0.9, "plugin": "off"}.items()
    assert "cannot show what sampled drafts gain" in result.json["notes"][0]


def test_loopback_goes_past_a_proxy(cli, canned, second, monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", second.url)
    assert cli("acceptance", "--url", canned.url).code == 0
    assert (len(canned.bodies), second.bodies) == (16, [])
