"""The commands as a shell runs them."""

import json
import os
import signal
import subprocess
import sys
from importlib.metadata import version

import pytest

from ascend_spec import emulator
from ascend_spec.tools.cli import device, main

COMMAND = [sys.executable, "-m", "ascend_spec.tools.cli"]


def run(*command):
    """Outside the emulator, which the tests themselves run under."""
    plain = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return subprocess.run(command, env=plain, capture_output=True, text=True, check=False)


@pytest.mark.parametrize(
    "command", ["", "qualify", "acceptance", "tune", "audit", "bench", "doctor", "emulate"]
)
def test_help_shows_examples_without_importing_torch(command):
    result = run(sys.executable, "-X", "importtime", *COMMAND[1:], *command.split(), "--help")
    assert "examples:" in result.stdout
    assert " torch\n" not in result.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "give one source"),
        ("--model m", "needs --speculative-config"),
        ("--from a --watch", "--watch needs --url"),
        ("--from a --temperature 0", "--temperature has no effect"),
        ("--url u --tensor-parallel-size 2", "unknown flag --tensor-parallel-size"),
        ("--from a --plot a.gif", ".png or .svg"),
        ("--from nowhere", "cannot read nowhere"),
    ],
)
def test_flags_that_do_not_fit(cli, flags, message):
    result = cli("acceptance", *flags.split())
    assert result.code == 2
    assert message in result.complaint


def test_bench_runs_only_what_is_asked_for(cli):
    flags = ["--cases", "top-p", "--batch", "2", "--count-at", "2", "--vocab", "300", "--json"]
    (result,) = cli("bench", *flags, "--only", "torch").json["results"]
    assert (set(result["milliseconds"]), set(result["counts"])) == ({"floor", "torch"}, {"torch"})
    refusal = cli("bench", *flags, "--only", "vllm")
    assert refusal.code == 2
    assert "--only takes host, torch, triton, got 'vllm'" in refusal.complaint


def test_an_interrupted_bench_keeps_its_rows():
    flags = ["--cases", "greedy,top-p,block", "--batch", "1", "--only", "torch", "--json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*COMMAND, "bench", *flags], **pipes) as bench:
        next(line for line in bench.stderr if line.startswith("greedy"))
        bench.send_signal(signal.SIGINT)
        report = json.loads(bench.communicate()[0])
    assert bench.returncode == 130
    assert report["results"][0]["milliseconds"]["torch"] > 0
    assert not report["results"][-1]["counts"]


def test_emulate_says_so_and_passes_on_the_exit_code():
    result = run(*COMMAND, "emulate", "sh", "-c", "echo $VLLM_HOST_IP; exit 7")
    assert (result.returncode, result.stdout) == (7, "127.0.0.1\n")
    assert emulator.NOTICE in result.stderr
    assert run(*COMMAND, "emulate", "no-such-program").returncode == 127


@pytest.mark.slow
def test_the_emulator_is_inert_unless_asked_for_and_names_what_it_lacks():
    code = [sys.executable, "-c", "import ascend_spec.emulator, torch_npu; torch_npu.npu_dropout()"]
    assert "No module named 'torch_npu'" in run(*code).stderr
    assert "has no torch_npu.npu_dropout" in run(*COMMAND, "emulate", *code).stderr


@pytest.mark.parametrize(("command", "code"), [("doctor", 1), ("audit", 2)])
def test_torch_npu_without_a_device_is_a_failure(monkeypatch, capsys, command, code):
    monkeypatch.setenv("VLLM_LOGGING_LEVEL", "ERROR")  # Or the command would set it for good.
    monkeypatch.setattr(emulator, "is_active", lambda: False)
    monkeypatch.setattr(device, "has_npu", lambda: False)
    monkeypatch.setattr(device, "find_spec", lambda name: name)
    monkeypatch.setattr(emulator, "execute", lambda command: pytest.fail("it emulated"))
    assert main([command]) == code
    assert "there is no /dev/davinci* device" in "".join(capsys.readouterr())


def test_a_report_names_the_build(cli, canned):
    assert version("ascend-spec") in cli("acceptance", "--url", canned.url).out
    assert cli("acceptance", "--url", canned.url, "--json").json["build"] == version("ascend-spec")
