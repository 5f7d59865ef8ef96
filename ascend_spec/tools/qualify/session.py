"""Runs a qualification: `doctor` first, and then the servers, in turn or side by side."""

import json
import math
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ascend_spec.tools import ToolError
from ascend_spec.tools.acceptance.prompts import Prompt
from ascend_spec.tools.client import Client
from ascend_spec.tools.launch.serve_command import ServeCommand
from ascend_spec.tools.qualify.budget import OutOfTime, share_of, until
from ascend_spec.tools.qualify.examination import Examination
from ascend_spec.tools.qualify.ratios import FEWEST_ROUNDS
from ascend_spec.tools.qualify.results import PLAIN, PLUGIN, STOCK, Results, Role, Run
from ascend_spec.tools.qualify.servers import Server, ServerFailed, serving
from ascend_spec.tools.qualify.verdict import Judgement
from ascend_spec.tools.secrecy import Secrets
from ascend_spec.trial.process_group import process_group

MINUTES_A_SERVER = 12  # Of measuring, unless the operator sets a limit.
_ORDER = PLUGIN, STOCK, PLAIN  # If the run is cut short, the main comparison is there.
_MOST_ROUNDS, _MOST_REPEATS = 50, 2
_SECONDS_TO_END = 15  # For stopping the last server.
_PLUGINS_WEIGHT = 1.5  # Of the time, beside another server's. It also has the audit.
# The most that each may take of the time that is left for it.
_DOCTORS_SHARE, _STARTS_SHARE, _PLUGINS_CHECKS_SHARE, _CHECKS_SHARE = 0.2, 0.75, 0.55, 0.2


@dataclass
class Session:
    results: Results
    prompts: Sequence[Prompt]
    secrets: Secrets
    logs: Path
    minutes: float | None  # For all, with the starts.
    say: Callable[[str], None]

    def __post_init__(self) -> None:
        self._deadline = None
        if self.minutes is not None:
            seconds = 60 * self.minutes
            self._deadline = time.monotonic() + seconds - min(_SECONDS_TO_END, seconds / 10)

    def ask_the_doctor(self, doctor: Sequence[str], command: ServeCommand) -> str | None:
        """Returns why it could not run, if so.

        It runs as a process, because the host keeps state from a config, and holds a device.
        """
        self.say("doctor")
        log, words = self.logs / "doctor.log", [*doctor, "--json", "vllm", "serve"]
        deadline = self._deadline and share_of(self._deadline, _DOCTORS_SHARE)
        try:
            with (
                log.open("wb") as file,
                process_group(words + command.arguments, file) as process,
                until(deadline),
            ):
                process.wait()
        except OutOfTime:
            self.results.note("`doctor` did not finish in its share of the time.")
            return None
        text = log.read_text(errors="replace")
        if report := re.search(r'^\{\n  "format_version".*?^\}', text, re.MULTILINE | re.DOTALL):
            self.results.doctor = [
                found | {"detail": self.secrets.hide(found["detail"])}
                for found in json.loads(report[0])["findings"]
            ]
        # Its last words say what is wrong with the command.
        complaints = re.findall("^ascend-spec: (.*)", text, re.MULTILINE) or ["doctor failed."]
        return self.secrets.hide(complaints[-1]) if process.returncode > 1 else None

    def measure_running(self, clients: Mapping[Role, Client]) -> None:
        sitting, exams = Run().sitting, []
        for role in (role for role in _ORDER if role in clients):
            self.results.runs[role] = [run := Run(sitting=sitting)]
            exams.append(
                Examination(self.results, role, run, clients[role], self.prompts, self.say)
            )
        self._measure(exams, self._end_of([*clients], []))
        self.results.complete = True

    def start_and_measure(self, command: ServeCommand, timeout: float) -> None:
        if not self.results.found_by_doctor("refused", "refused by the host"):
            for place, role in enumerate(_ORDER):
                self._take_a_turn(command, timeout, role, _ORDER[place + 1 :])
        self.results.complete = True
        for _ in range(_MOST_REPEATS if self.minutes is None else 0):
            if again := Judgement(self.results).to_measure_again():
                self._take_a_turn(command, timeout, again, ())

    def _take_a_turn(
        self, command: ServeCommand, timeout: float, role: Role, later: Sequence[Role]
    ) -> None:
        self.results.runs.setdefault(role, []).append(run := Run())
        self.say(f"{role}: starting")
        began, end = time.monotonic(), self._end_of([role], later)
        log = self.logs / f"{role.replace(' ', '-')}-{len(self.results.of(role))}.log"
        with serving(command, role, log, timeout) as server:
            try:
                with until(self._deadline and share_of(end, _STARTS_SHARE)):
                    server.wait_until_ready()
            except OutOfTime:
                taken = (time.monotonic() - began) / 60
                raise ToolError(
                    f"a start takes over {taken:.1f} minutes, and there are three, so --minutes "
                    f"{self.minutes:g} cannot be enough. Leave it out, and starts do not count."
                ) from None
            except ServerFailed as error:
                run.failure, run.is_at_fault = self.secrets.hide(str(error)), True
                return
            run.start_seconds = time.monotonic() - began
            run.summary = list(map(self.secrets.hide, server.summary()))
            exam = Examination(self.results, role, run, server.client, self.prompts, self.say)
            self._measure([exam], end if self._deadline else self._end_of([role], later), server)

    def _end_of(self, roles: Sequence[Role], later: Sequence[Role]) -> float:
        """Returns when the time for these servers is up."""
        own, others = (
            sum(_PLUGINS_WEIGHT if r == PLUGIN else 1 for r in rs) for rs in (roles, later)
        )
        if self._deadline is None:
            return time.monotonic() + 60 * MINUTES_A_SERVER * own
        return share_of(self._deadline, own / (own + others))

    def _measure(self, exams: list[Examination], end: float, server: Server | None = None) -> None:
        def each(step: Callable[[Examination], None]) -> None:
            for exam in (exam for exam in exams if not exam.run.failure):
                with self._noting_a_failure(exam.run, server):
                    step(exam)

        def check(exam: Examination) -> None:
            if not any(run.greedy for run in self.results.of(exam.role)):  # A repeat is for speed.
                share = _PLUGINS_CHECKS_SHARE if exam.role == PLUGIN else _CHECKS_SHARE
                exam.check(share_of(end, share / math.sqrt(len(exams))))

        rounds = 0
        try:
            with until(self._deadline):
                each(Examination.identify)
                if len(exams) > 1 and not all(exam.run.deployment for exam in exams):
                    return  # Without all of them there can be no verdict.
                each(check)
                each(Examination.warm_up)
                began = time.monotonic()
                while rounds < _MOST_ROUNDS:
                    each(lambda exam: exam.time_a_round(rounds))  # noqa: B023
                    rounds += 1
                    pace = (time.monotonic() - began) / rounds
                    if rounds >= FEWEST_ROUNDS and time.monotonic() + pace > end:
                        break
                    if self._deadline and began + FEWEST_ROUNDS * pace > end:
                        raise self._too_short(FEWEST_ROUNDS * pace / max(end - began, pace / 4))
        except OutOfTime:  # Its finished rounds still count.
            if rounds < FEWEST_ROUNDS:
                raise self._too_short(FEWEST_ROUNDS / max(rounds, 0.5)) from None

    def _too_short(self, factor: float) -> ToolError:
        needed = math.ceil(1.2 * factor * (self.minutes or 0))
        return ToolError(
            f"{FEWEST_ROUNDS} rounds do not fit in --minutes {self.minutes:g}. They need about "
            f"--minutes {needed}, or a lower --max-tokens or --concurrency."
        )

    @contextmanager
    def _noting_a_failure(self, run: Run, server: Server | None) -> Iterator[None]:
        try:
            yield
        except ToolError as error:
            failure, run.is_at_fault = _failure(error, run, server)
            run.failure = self.secrets.hide(failure)


def _failure(error: ToolError, run: Run, server: Server | None) -> tuple[str, bool]:
    """Returns what happened, and whether the server is at fault.

    What a server says of a request may quote the prompt, so none of it is kept.
    """
    if server is not None and (cause := server.cause_of_death()):
        return f"died ({cause})", True
    text = str(error)
    if (status := re.search(r" answered (\d+)", text)) and status[1] not in ("401", "403", "404"):
        return f"answered a request with HTTP {status[1]}", int(status[1]) >= 500
    if " failed a request" in text:
        return "failed a request", True
    if re.search("cannot reach|ended a reply early|did not answer", text):
        return ("died or hung", True) if run.deployment else ("cannot be reached", False)
    if status and run.deployment and status[1] == "404":
        return "answered a request with HTTP 404", False
    return f"could not be measured: {text.removesuffix('.')}", False
