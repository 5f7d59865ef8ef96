"""Starts the operator's command as a server on loopback, and leaves no process of it behind."""

import os
import re
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ascend_spec.options import KEY, OFF_SWITCH
from ascend_spec.tools import ToolError
from ascend_spec.tools.client import Client
from ascend_spec.tools.launch.serve_command import ServeCommand
from ascend_spec.tools.launch.serve_words import OF_SPECULATION
from ascend_spec.tools.qualify.results import PLAIN, PLUGIN
from ascend_spec.trial.process_group import process_group

# How clients reach the server. The counters must be on, as acceptance is read from them.
_REPLACED = re.compile(
    r"host|port|uds|ssl-.*|enable-ssl-refresh|api-key|root-path|disable-log-stats"
)
_NEEDS_OTHERS = re.compile(
    r"headless|data-parallel-(rank|start-rank|external-lb|hybrid-lb)|kv-transfer-config"
)
_ERROR = re.compile(r"\b(\w+(?:Error|Exception)): .*")
_VAGUE = re.compile("initialization failed|failed to start|EngineDeadError|See (root|stack)")


class ServerFailed(ToolError):
    """Signals that a server died or hung."""


def check_it_stands_alone(command: ServeCommand) -> None:
    values = {flag.name: flag.values for flag in command.flags}
    reasons = [name for name in values if _NEEDS_OTHERS.fullmatch(name)]
    if "kv_both" in str(values.get("kv-transfer-config")):
        reasons.remove("kv-transfer-config")
    if values.get("nnodes", ["1"]) != ["1"]:
        reasons.append("nnodes")
    if values.get("data-parallel-size-local") not in (None, values.get("data-parallel-size")):
        reasons.append("data-parallel-size-local")
    if reasons:
        raise ToolError(
            f"with --{reasons[0]} this is one part of a deployment, which qualify cannot start. "
            "Start the deployment yourself in each role, and measure it with --url and --save."
        )


class Server:
    def __init__(self, process: subprocess.Popen, client: Client, log: Path) -> None:
        self._process, self.client, self._log = process, client, log

    def wait_until_ready(self) -> None:
        while True:
            with suppress(ToolError):
                if self.client.model:
                    return
            # An API server can outlive an engine that failed to start.
            if self._process.poll() is not None or "EngineCore failed to start" in self._text():
                errors = [found[0] for found in _ERROR.finditer(self._text())]
                cause = next((e for e in reversed(errors) if not _VAGUE.search(e)), "see its log")
                raise ServerFailed(f"did not start ({cause[:300]})")
            time.sleep(0.5)

    def cause_of_death(self) -> str | None:
        """Returns what killed it, if it is dead. A message may quote a prompt, and is left out."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        text = self._text()
        if self._process.poll() is None and "EngineDeadError" not in text:
            return None
        kinds = [found[1] for found in _ERROR.finditer(text) if not _VAGUE.search(found[0])]
        return kinds[0] if kinds else "no error in its log"

    def summary(self) -> list[str]:
        """Returns the plugin's start-up summary, or its warning that it is off."""
        found = re.search(rf"{KEY} (is off.*|\S+ on vllm-ascend .* is on\.)((\n.*)*)", self._text())
        if found is None:
            return []
        # Each further line has the log's prefix, and then an indent.
        rows = (re.search(r"(?:^|\] )  (\w.*: .*)", line) for line in found[2].split("\n")[1:11])
        return [f"{KEY} {found[1]}", *(row[1] for row in rows if row)]

    def _text(self) -> str:
        return re.sub(r"\x1b\[[\d;]*m", "", self._log.read_text(errors="replace"))


@contextmanager
def serving(command: ServeCommand, role: str, log: Path, timeout: float) -> Iterator[Server]:
    command = command.without(_REPLACED.fullmatch)
    if role == PLAIN:
        command = command.without(OF_SPECULATION.fullmatch)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    words = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", *command.arguments]
    words += ["--host", "127.0.0.1", "--port", str(port)]
    variables = {OFF_SWITCH: str(int(role == PLUGIN)), "PYTHONUNBUFFERED": "1"}
    variables |= {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}
    with log.open("wb") as file, process_group(words, file, env=os.environ | variables) as process:
        yield Server(process, Client(f"http://127.0.0.1:{port}", timeout), log)
