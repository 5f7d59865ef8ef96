"""Lists the kinds of server whose kernels differ, and finds the binaries that each compiles."""

from collections.abc import Callable

import pytest
import torch

from ascend_spec.ops.triton_backend import TritonBackend
from ascend_spec.policy.draft_mode import DraftMode
from ascend_spec.trial.warmup import Calls, WarmupSpec
from tests.ops.compiled_ir.device import Binary, launches_to

CPU = torch.device("cpu")
_V1 = {"draft_mode": DraftMode.ADAPTIVE, "token_dtype": torch.int32}
SERVERS = {
    "bf16": (torch.bfloat16, WarmupSpec(**_V1)),
    "fp16": (torch.float16, WarmupSpec(draft_mode=DraftMode.ADAPTIVE)),
    "fp32": (torch.float32, WarmupSpec(draft_mode=DraftMode.ADAPTIVE)),
    "an fp32 head": (torch.float32, WarmupSpec(**_V1, draft_dtype=torch.bfloat16)),
}
EACH_SERVER = [
    pytest.param(name, marks=[pytest.mark.extended] * (name != "bf16")) for name in SERVERS
]


def binaries_of(call: Callable[[], object]) -> list[Binary]:
    binaries: dict[Binary, None] = {}
    with launches_to(lambda binary, *_: binaries.setdefault(binary)):
        call()
    return list(binaries)


def compiled_by(server: str) -> list[Binary]:
    dtype, spec = SERVERS[server]
    calls = Calls(9000, dtype, CPU, spec=spec).warmup().values()
    return binaries_of(lambda: [call(TritonBackend(CPU)) for call in calls])
