"""Runs a qualification: `doctor` first, and then each server in its turn."""

import json
import re
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from ascend_spec.tools import ToolError
from ascend_spec.tools.acceptance.prompts import Prompt
from ascend_spec.tools.client import Client
from ascend_spec.tools.launch.serve_command import ServeCommand
from ascend_spec.tools.qualify.budget import OutOfTime, share_of, until
from ascend_spec.tools.qualify.examination import Examination
from ascend_spec.tools.qualify.results import PLUGIN, ROLES, Results, Run
from ascend_spec.tools.qualify.servers import Server, ServerFailed, serving
from ascend_spec.trial.process_group import process_group

_PLUGINS_WEIGHT = 1.5  # Of the time, beside another server's. It also has the audit.
_DOCTORS_SHARE = 0.2
_OVERRUN = 1.25  # A turn may take this much of its share before it is cut off.


@dataclass
class Session:
    results: Results
    command: ServeCommand | None
    running: Mapping[str, Client]  # By role. With any of these, no server is started.
    prompts: Sequence[Prompt]
    logs: Path
    timeout: float  # For one request.
    say: Callable[[str], None]
    doctor: Sequence[str]  # The command that runs it.

    def run(self, deadline: float) -> None:
        if self.command is not None:
            self._ask_the_doctor(self.command, share_of(deadline, _DOCTORS_SHARE))
        is_refused = self.results.found_by_doctor("refused", "refused by the host")
        roles = [role for role in ROLES if role in self.running or not (self.running or is_refused)]
        weights = [_PLUGINS_WEIGHT if role == PLUGIN else 1 for role in roles]
        for place, role in enumerate(roles):
            share = weights[place] / sum(weights[place:])
            cut_off = share_of(deadline, min(_OVERRUN * share, 1))
            self._take_a_turn(role, share_of(deadline, min(share, 0.95)), cut_off)
        self.results.complete = True

    def _ask_the_doctor(self, command: ServeCommand, deadline: float) -> None:
        """Runs it as a process, because the host keeps state from a config, and holds a device."""
        self.say("doctor")
        log = self.logs / "doctor.log"
        words = [*self.doctor, "--json", "vllm", "serve", *command.arguments]
        try:
            with log.open("wb") as file, process_group(words, file) as process, until(deadline):
                process.wait()
        except OutOfTime:
            self.results.notes.append("`doctor` did not finish in its share of the time.")
            return
        text = log.read_text(errors="replace")
        if report := re.search(r'^\{\n  "format_version".*?^\}', text, re.MULTILINE | re.DOTALL):
            self.results.doctor = json.loads(report[0])["findings"]
        if process.returncode > 1:  # Its last words say what is wrong with the command.
            complaints = re.findall("^ascend-spec: (.*)", text, re.MULTILINE) or ["doctor failed."]
            if not self.running:
                raise ToolError(complaints[-1])
            self.results.notes.append(f"`doctor` could not run here: {complaints[-1]}")

    def _take_a_turn(self, role: str, end: float, cut_off: float) -> None:
        run = self.results.runs[role] = Run()
        server, began = None, time.monotonic()
        with ExitStack() as stack:
            try:
                with until(cut_off):
                    if role not in self.running:
                        assert self.command is not None
                        self.say(f"{role}: starting")
                        log = self.logs / f"{role.replace(' ', '-')}.log"
                        server = stack.enter_context(serving(self.command, role, log, self.timeout))
                        server.wait_until_ready()
                        run.start_seconds, run.summary = time.monotonic() - began, server.summary()
                    client = server.client if server else self.running[role]
                    Examination(
                        self.results, role, client, self.prompts, lambda s: self.say(f"{role}: {s}")
                    ).run(end)
            except OutOfTime:  # Its finished rounds still count.
                if not run.started:
                    run.failure = "did not start in its share of the time. Raise --minutes"
            except ToolError as error:
                run.failure, run.is_at_fault = _failure(error, run, server)


def _failure(error: ToolError, run: Run, server: Server | None) -> tuple[str, bool]:
    """Returns what happened, and whether the server is at fault.

    What a server says of a request may quote the prompt, so none of it is kept.
    """
    if isinstance(error, ServerFailed):
        return str(error), True
    if server is not None and (cause := server.cause_of_death()):
        return f"died ({cause})", True
    text = str(error)
    if status := re.search(r" answered (\d+)", text):
        return f"answered a request with HTTP {status[1]}", int(status[1]) >= 500
    if " failed a request" in text:
        return "failed a request", True
    if re.search("cannot reach|ended a reply early|did not answer", text):
        return ("died or hung", True) if run.started else ("cannot be reached", False)
    return f"could not be measured: {text.removesuffix('.')}", False
