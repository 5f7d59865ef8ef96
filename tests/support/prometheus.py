"""Debian's Prometheus, which `scripts/test.sh` unpacks into the environment."""

import json
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import requests

from tests.checkpoints import ROOT
from tests.support.server import free_port

ALERTS, DASHBOARD = (ROOT / "docs/monitoring" / name for name in ("alerts.yml", "dashboard.json"))


def program(name):
    if not (path := Path(sys.prefix, "prometheus/usr/bin", name)).exists():
        pytest.skip("scripts/test.sh fetches Prometheus where there is apt-get")
    return path


@contextmanager
def scraping(servers, folder):
    """Yields a function from a query to the labels of its series, which waits for some."""
    targets = [server.url.removeprefix("http://") for server in servers]
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(ALERTS)],
        "scrape_configs": [{"job_name": "vllm", "static_configs": [{"targets": targets}]}],
    }
    (path := folder / "prometheus.yml").write_text(json.dumps(config))
    address = f"127.0.0.1:{free_port()}"

    def query(expression):
        for _ in range(100):
            with suppress(requests.ConnectionError):
                reply = requests.get(f"http://{address}/api/v1/query", {"query": expression})
                assert reply.status_code in (200, 503), reply.text
                if reply.ok and (series := reply.json()["data"]["result"]):
                    return [found["metric"] for found in series]
            time.sleep(0.3)
        return []

    flags = [f"--config.file={path}", f"--storage.tsdb.path={folder / 'data'}"]
    command = [program("prometheus"), *flags, f"--web.listen-address={address}"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            assert query(f"sum(up) == {len(servers)}")  # So that the counters are seen at zero.
            yield query
        finally:
            process.terminate()
