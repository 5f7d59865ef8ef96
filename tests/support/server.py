"""`vllm serve` on loopback, started as a user would start it."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import openai
import requests

START_TIMEOUT_S = 400
SMALL = ["--max-num-seqs", "32", "--max-num-batched-tokens", "512"]
SMALL += ["--kv-cache-memory-bytes", str(256 << 20)]
SMALL_AND_EAGER = [*SMALL, "--enforce-eager"]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@dataclass
class Server:
    url: str
    model: str
    process: subprocess.Popen
    log_file: Path

    @property
    def client(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)

    def metric(self, name):
        lines = requests.get(f"{self.url}/metrics").text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(name + "{"))


@contextmanager
def serve(model, *flags, log_file, env=None):
    port = free_port()
    vllm = Path(sys.executable).with_name("vllm")
    with log_file.open("w") as log:
        process = subprocess.Popen(
            [vllm, "serve", model, "--host", "127.0.0.1", "--port", str(port), *flags],
            stdout=log,
            stderr=subprocess.STDOUT,
            env={**os.environ, "OMP_NUM_THREADS": "1", **(env or {})},
            start_new_session=True,
        )
    server = Server(f"http://127.0.0.1:{port}", model, process, log_file)
    try:
        deadline = time.monotonic() + START_TIMEOUT_S
        while not _healthy(server):
            alive = process.poll() is None and time.monotonic() < deadline
            assert alive, log_file.read_text()[-8000:]
            time.sleep(0.5)
        yield server
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(15)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def _healthy(server):
    try:
        return requests.get(f"{server.url}/health").ok
    except requests.ConnectionError:
        return False
