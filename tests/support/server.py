"""`vllm serve` on loopback."""

import json
import os
import re
import secrets
import signal
import socket
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from pathlib import Path

import openai
import requests

from ascend_spec.emulator import RENDEZVOUS_DIR
from tests.support.engine import OFF, preloaded, redirect_output
from tests.support.features import note_the_start

START_TIMEOUT_S = 400
ENGINE_DIED = re.compile("EngineCore failed to start|EngineDeadError")
SMALL = ["--max-num-seqs", "32", "--max-num-batched-tokens", "512"]
SMALL += ["--kv-cache-memory-bytes", str(256 << 20)]
SMALL_AND_EAGER = [*SMALL, "--enforce-eager"]


def first_of_free_ports(count=8):
    """A connector's ranks count up from its port. These lie below those that Linux hands out."""
    while True:
        first = secrets.choice(range(20_000, 30_000, count))
        with suppress(OSError), ExitStack() as stack:
            for port in range(first, first + count):
                stack.enter_context(socket.socket()).bind(("127.0.0.1", port))
            return first


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def as_flags(args):
    """Engine arguments, as a command line."""
    flags = []
    for name, value in args.items():
        name = name.replace("_", "-")
        if isinstance(value, bool):
            flags += [f"--{name}"] if value else [f"--no-{name}"] * (name != "disable-log-stats")
        else:
            flags += [f"--{name}", json.dumps(value) if isinstance(value, dict) else str(value)]
    return flags


@dataclass
class Server:
    url: str
    model: str
    process: BaseProcess
    log_file: Path

    @property
    def client(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)

    def metric(self, name):
        lines = requests.get(f"{self.url}/metrics").text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(name + "{"))


@contextmanager
def serve(model, *flags, log_file, env=None, afresh=False, before=None):
    with serve_together([(model, flags, log_file, env)], afresh, before) as (server,):
        yield server


@contextmanager
def serve_together(commands, afresh=False, before=None):
    """Each is (model, flags, log file, variables). Yields those that are not headless.

    They fork from a process that has imported the host, unless they start `afresh` as a user's do.
    A forked one first calls `before`.
    """
    with ExitStack() as stack:
        servers, listening = [], []
        meeting = {RENDEZVOUS_DIR: stack.enter_context(tempfile.TemporaryDirectory())}
        for model, flags, log_file, env in commands:
            port = free_port()
            argv = ["vllm", "serve", model, "--host", "127.0.0.1", "--port", str(port), *flags]
            variables = {**os.environ, "OMP_NUM_THREADS": "1", **meeting, **(env or {})}
            log_file.touch()
            start = (argv, variables, log_file, afresh, before)
            process = preloaded.Process(target=_run, args=start)
            process.start()
            stack.callback(_stop, process)
            servers.append(Server(f"http://127.0.0.1:{port}", model, process, log_file))
            listening += servers[-1:] * ("--headless" not in flags)
        deadline = time.monotonic() + START_TIMEOUT_S
        while not all(map(_healthy, listening)):
            for server in servers:
                log = server.log_file.read_text()
                alive = server.process.is_alive() and time.monotonic() < deadline
                assert alive, log[-12_000:]
                assert not ENGINE_DIED.search(log), log[-12_000:]  # Its API server may live on.
            time.sleep(0.3)
        for log in (server.log_file.read_text() for server in servers):
            assert before or OFF not in log, log[log.index(OFF) :][:1000]
            note_the_start(log)
        yield listening


def _run(argv, variables, log_file, afresh, before):
    os.setsid()
    redirect_output(log_file)
    if afresh:
        variables.pop("VLLM_WORKER_MULTIPROC_METHOD", None)  # The emulator's choice.
        os.execve(Path(sys.executable).with_name("vllm"), argv, variables)
    os.environ.update(variables, VLLM_WORKER_MULTIPROC_METHOD="fork")
    from vllm.entrypoints.cli.main import main

    sys.argv = argv
    if before:
        before()
    main()


def _stop(process):
    process.terminate()
    process.join(3)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def _healthy(server):
    try:
        return requests.get(f"{server.url}/health", timeout=1).ok
    except (requests.ConnectionError, requests.Timeout):
        return False
