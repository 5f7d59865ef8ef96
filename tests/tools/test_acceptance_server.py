"""`ascend-spec acceptance --url` against a server that misbehaves."""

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


def press_ctrl_c():
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(0.2)
    return 500


@pytest.mark.parametrize(("mishap", "code"), [(lambda: 429, 2), (press_ctrl_c, 130)])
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
