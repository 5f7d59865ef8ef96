"""Reports and messages show only values that are known to be harmless."""

import pytest

from ascend_spec.tools.client import _reason
from ascend_spec.tools.launch.serve_command import ServeCommand
from ascend_spec.tools.secrecy import Secrets

SCRIPT = """export HF_TOKEN=hush1 STORE=hush2222
vllm serve https://me:hush/3@hub/m --api-key hush4 --hf_token=hush5 --header $OBS_SK -tp 8 \\
  --x '{"ak": "hush6", "sk": "hush7", "pass": 987654, "deep": [{"url": "s3://b?sig=hush8"}]}' \\
  --x.pass hush9 --y '{"account": 987654}' --z -hush12 --quantization $OBS_SK \\
  --speculative-config '{"method": "mtp", "num_speculative_tokens": 3, "model": "/w/head"}'
"""


def test_a_command_keeps_only_what_is_harmless(monkeypatch):
    monkeypatch.setenv("OBS_SK", "hush0")
    secrets = Secrets(command := ServeCommand.parse([SCRIPT]))
    quoted = secrets.hide(" ".join([*command.arguments, "hush2222"]))
    for text in (secrets.command, quoted):
        assert "hush" not in text
        assert "987654" not in text
        assert all(kept in text for kept in ("-tp 8", '"mtp"', '_tokens": 3', "/w/head"))
    assert "HF_TOKEN=..." in secrets.command


def test_a_servers_error_does_not_quote_the_prompt():
    assert _reason({"message": "the model's input {'content': 'hush'}"}) == "the model's input ..."


@pytest.mark.parametrize("tool", ["acceptance", "audit", "doctor", "tune"])
@pytest.mark.parametrize(
    "url",
    [
        "127.0.0.1:1/?token=hush",
        "127.0.0.1:1/hush/v1",
        "http://me:hush@127.0.0.1:1",
        "http://me:hush/x@127.0.0.1:1",
    ],
)
def test_an_address_shows_only_its_host(cli, tool, url):
    result = cli(tool, "--url", url)
    assert (result.code, "hush" in result.out + result.err) == (2, False)
