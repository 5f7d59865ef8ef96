import os

import pytest
from hypothesis import settings

from ascend_spec.ops.torch_backend import TorchBackend

os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", params=["torch"])
def backend(request):
    return TorchBackend()
