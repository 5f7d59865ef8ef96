import os
import signal

import pytest
import torch
from hypothesis import settings

from ascend_spec.ops.torch_backend import TorchBackend
from tests.support.device import ACCELERATOR, OnAccelerator

# Also on a real device, where no emulator sets these.
os.environ.update(
    GLOO_SOCKET_IFNAME="lo", VLLM_HOST_IP="127.0.0.1", VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1"
)
# Engine tests state their settings, so that they hold on a device too. This keeps them honest.
os.environ["ASCEND_SPEC_HOST_DEFAULTS"] = "1"
if not ACCELERATOR:
    os.environ["TRITON_INTERPRET"] = "1"
# A background job ignores Ctrl-C, and so would the commands that its tests start.
signal.signal(signal.SIGINT, signal.default_int_handler)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
pytest.register_assert_rewrite("tests.support.shapes")


@pytest.fixture(scope="session")
def triton():
    from ascend_spec.ops.triton_backend import TritonBackend

    if ACCELERATOR:
        return OnAccelerator(TritonBackend(ACCELERATOR))
    return TritonBackend(torch.device("cpu"))


@pytest.fixture(scope="session", params=["torch", pytest.param("triton", marks=pytest.mark.slow)])
def backend(request):
    if request.param == "triton":
        return request.getfixturevalue("triton")
    return OnAccelerator(TorchBackend()) if ACCELERATOR else TorchBackend()
