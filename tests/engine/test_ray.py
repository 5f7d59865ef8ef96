"""Two ranks as Ray's actors, whose processes do not descend from the server's."""

import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from ascend_spec.emulator import RENDEZVOUS_DIR
from tests.support import shapes
from tests.support.engine import engine_args
from tests.support.features import runs
from tests.support.host import oldest_and_newest
from tests.support.server import as_flags, serve
from tests.support.shapes import OverHttp, drafting, model_args

RAY = Path(sys.prefix, "ray")  # Apart from the host, which would import it in every process.
START = """
import sys, ray
ray.init(
    address="local", num_cpus=2, resources={"NPU": 2}, object_store_memory=128 << 20,
    include_dashboard=False, _node_ip_address="127.0.0.1", _temp_dir=sys.argv[1],
)
print(ray.get_runtime_context().gcs_address, flush=True)
sys.stdin.read()
ray.shutdown()
"""


@contextmanager
def ray_on_loopback():
    """Yields the variables with which a server joins it, and its process."""
    with tempfile.TemporaryDirectory() as folder:  # Short, as the paths of its sockets must be.
        variables = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        variables |= {"PYTHONPATH": f"{os.environ['PYTHONPATH']}{os.pathsep}{RAY}"}
        variables |= {
            RENDEZVOUS_DIR: folder,
            "RAY_worker_niceness": "0",
        }  # Or busy tests starve them.
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        command = [sys.executable, "-c", START, folder]
        with subprocess.Popen(command, env=os.environ | variables, **pipes) as head:
            yield variables | {"RAY_ADDRESS": head.stdout.readline().strip()}, head


def addresses_listened_on(process):
    family = psutil.Process(process.pid).children(recursive=True)
    sockets = (each for member in family for each in member.net_connections())
    return {each.laddr.ip.removeprefix("::ffff:") for each in sockets if each.status == "LISTEN"}


@oldest_and_newest
@pytest.mark.extended
@pytest.mark.skipif(not RAY.exists(), reason="`scripts/test.sh full` installs Ray")
@runs("Ray")
def test_promises(tmp_path):
    speculation, ranks = drafting("mtp"), {"tensor_parallel_size": 2}
    args = model_args("deepseek") | speculation | ranks | {"distributed_executor_backend": "ray"}
    args = engine_args(**args, options={"verification": "coupled"})
    command = args.pop("model"), *as_flags(args)
    with (
        ray_on_loopback() as (variables, head),
        serve(*command, log_file=tmp_path / "log", env=variables, afresh=True) as server,
    ):
        assert addresses_listened_on(head) == {"127.0.0.1"}
        shapes.assert_promises(OverHttp([server.url], [server]), "deepseek", "coupled")
