"""Emulates the NPU on a CPU, so that the unedited vLLM and vllm-ascend run.

Importing this package changes nothing. A process is emulated when it starts with `environment()`.
"""

import os
import sys
import sysconfig
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

SITE = str(Path(__file__).parent / "site")
NOTICE = (
    "ascend-spec: the NPU is emulated on this CPU. Tokens and acceptance rates are the models' "
    "own; timings say nothing about an NPU."
)
# An emulated server shows this on /metrics, so that its clients can label their timings.
METRIC = "ascend_spec_emulated"
RENDEZVOUS_DIR = "ASCEND_SPEC_RENDEZVOUS_DIR"  # The variable that names where ranks meet.

# vLLM otherwise reports usage and binds this machine's outward address.
_LOOPBACK = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
_DEFAULTS = {
    # Triton kernels run in its interpreter, also on a machine with a GPU.
    "TRITON_INTERPRET": "1",
    "CUDA_VISIBLE_DEVICES": "",
    # The host's compile caches store artifacts that only its NPU back end can load.
    "VLLM_USE_AOT_COMPILE": "0",
    "VLLM_DISABLE_COMPILE_CACHE": "1",
    "VLLM_USE_BYTECODE_HOOK": "0",  # It would then run, and it rejects 0.30's DeepSeek.
    "TORCHINDUCTOR_AUTOGRAD_CACHE": "0",
    # The host's custom operators return their inputs. Torch warns of that, but raises if CI is set.
    "TORCHINDUCTOR_ERROR_ON_CUSTOM_OP_ALIASING": "0",
    # A trial of interpreted kernels takes minutes.
    "ASCEND_SPEC_TRIAL_TIMEOUT": "600",
    "VLLM_ENGINE_READY_TIMEOUT_S": "3000",
    # A forked child would inherit a broken OpenMP thread pool.
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
}


def environment(base: Mapping[str, str] = os.environ) -> dict[str, str]:
    """Returns `base`, changed so that a process and its children run on the emulated device."""
    variables = {**_DEFAULTS, **base, **_LOOPBACK, "TORCH_DEVICE_BACKEND_AUTOLOAD": "1"}
    paths = [path for path in base.get("PYTHONPATH", "").split(os.pathsep) if path]
    variables["PYTHONPATH"] = os.pathsep.join(dict.fromkeys([SITE, *paths]))
    # Each engine process imports thousands of modules; compiling them anew doubles its start.
    variables.pop("PYTHONDONTWRITEBYTECODE", None)
    return variables


def is_active() -> bool:
    return SITE in os.environ.get("PYTHONPATH", "").split(os.pathsep)


def execute(command: Sequence[str]) -> NoReturn:
    """Runs `command` on the emulated device.

    It replaces this process, so that signals and the exit code are the command's own.
    """
    variables = environment()
    # `vllm` and `python` then mean this installation's, also when it is not activated.
    variables["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    print(NOTICE, file=sys.stderr, flush=True)
    os.execvpe(command[0], list(command), variables)
