"""A server with faults in its traffic, and the operator's tools against it."""

import json

import openai
import pytest

from ascend_spec import emulator
from ascend_spec.tools.cli import main
from tests.checkpoints import POISON
from tests.long_runs.soak import poisoned_server
from tests.support.host import IS_V1, on_v1


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = ["--data-parallel-size", "2", "--api-server-count", "1"] if IS_V1 else []
    with poisoned_server(tmp_path_factory.mktemp("serve") / "log", *flags) as server:
        yield server


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize(
    "params",
    [{"content": f"ab{POISON}"}, {"logit_bias": {str(ord(POISON)): 100}}],
    ids=["at prefill", "midway"],
)
def test_nan_is_an_error(server, stream, params):
    params = {"content": "ab", "model": server.model, "max_tokens": 8, **params}
    messages = [{"role": "user", "content": params.pop("content")}]
    with pytest.raises(openai.APIError, match="logits held NaN"):
        list(server.client.chat.completions.create(messages=messages, stream=stream, **params))


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"prompt": [97, 128]}, "(?i)prompt|token id"),
        ({"allowed_token_ids": [128]}, "allowed_token_ids"),
    ]
    + [({"seed": 2**63 - 1, "n": 2}, "seed")] * (not IS_V1),
)
def test_a_value_that_the_engine_cannot_hold_gets_a_400(server, fields, named):
    with pytest.raises(openai.BadRequestError, match=named):
        server.client.completions.create(model=server.model, prompt="ab", extra_body=fields)


def test_acceptance_sums_a_live_servers_engines(server, tmp_path, capsys):
    (prompts := tmp_path / "prompts.txt").write_text("abc\nponm\ndd\nj\n")
    before = server.metric("vllm:spec_decode_num_drafts_total")
    flags = ["--url", server.url, "--prompts", str(prompts), "--max-tokens", "12", "--json"]
    assert main(["acceptance", *flags]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["num_drafts"] == server.metric("vllm:spec_decode_num_drafts_total") - before > 8
    assert report["total_num_output_tokens"] == 48
    assert report["acceptance_per_position"][0] > 0.5
    assert report["emulated"] == emulator.is_active()
    assert report["notes"] == ["At temperature 0 this cannot show what sampled drafts gain."]


@on_v1
def test_audit_passes_a_live_server(server, capsys):
    assert (
        main(["audit", "--url", server.url, "--tokens", "2000", "--sensitivity", "0.1", "--json"])
        == 0
    )
    assert json.loads(capsys.readouterr().out)["frequencies"][0]["trials"] > 1900
