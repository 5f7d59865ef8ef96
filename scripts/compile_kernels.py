"""Compiles the kernels as far as the 910B's memory plan, and checks it. See compile_kernels.sh."""

import math
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from unittest.mock import MagicMock, Mock, patch

import ascendnpuir
import torch
import triton
import triton.language as tl
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend

from ascend_spec.draft_mode import DraftMode
from ascend_spec.ops.noise import TILE
from ascend_spec.ops.triton_backend.backend import MAX_VOCAB, TritonBackend
from ascend_spec.warmup import WarmupSpec, warmup_calls

CHIP = "Ascend910B3"
TIMEOUT_S = 120
BUFFER_BYTES = 192 << 10
COMPILER = Path(ascendnpuir.__file__).parent / "bin" / "bishengir-compile"
STAGES = ("auto-multi-buffer", "auto-bind-sub-block", "hfusion-compile", "hivm-compile")
INT32 = torch.int32
TARGET = GPUTarget("npu", CHIP, 0)


def launched_by(calls: dict[str, Callable[[], object]]) -> dict[str, list[ASTSource]]:
    """Returns what Triton's own launcher would compile for each call, beyond those before it.

    Only the device and the binary are stood in for.
    """
    sources: dict[str, list[ASTSource]] = {}

    def record(source: ASTSource, **_: object) -> Mock:
        source.hash()  # As a compile does. It notes the globals, which every launch then checks.
        sources[name].append(source)
        return MagicMock(src=source)

    driver = Mock(get_current_target=lambda: TARGET)
    with (
        patch.object(triton.runtime.driver, "active", driver),
        patch("triton.compiler.compile", record),
    ):
        for name, call in calls.items():
            sources[name] = []
            call()
    return sources


def label(source: ASTSource) -> str:
    types = source.signature
    dtypes = [types[name][1:] for name in ("logits", "q_logits", "token_ids") if name in types]
    return f"{source.name}({', '.join(dtypes)})"


def memory_plan(source: ASTSource) -> str:
    backend, context, stages = make_backend(TARGET), ir.context(), {}
    options = backend.parse_options({})
    backend.add_stages(stages, options)
    ir.load_dialects(context)
    code = source.make_ir(
        options, backend.get_codegen_implementation(), backend.get_module_map(), context
    )
    metadata = {**vars(options), "hash": "offline", "target": TARGET}
    for stage in ("ttir", "ttadapter"):
        code = stages[stage](code, metadata)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "in.mlir").write_text(re.sub(r', mix_mode\s*=\s*"\w*"', "", code))
        flags = [f"--enable-{stage}=true" for stage in (*STAGES, "triton-kernel-compile")]
        if source.signature["logits"] != "*bf16":
            # It takes most of the time and plans no memory, so one variant of each kernel has it.
            flags.append("--enable-hivm-graph-sync-solver=false")
        command = [COMPILER, "in.mlir", f"--target={CHIP}", *flags, "--save-temps=.", "-o", "out"]
        # It always exits with 1, because its last stage is not in the wheel.
        done = subprocess.run(
            command, cwd=folder, capture_output=True, text=True, timeout=TIMEOUT_S
        )
        plan = Path(folder, "module.hivm.opt.mlir")
        if not plan.exists():
            raise RuntimeError(done.stderr[:2000])
        return plan.read_text()


def buffer_bytes(plan: str) -> int:
    ends = [0]
    pattern = r"pointer_cast\((.*?)\).*?: memref<([\dx]*)[a-z]+(\d+), #hivm.address_space<ub>"
    for addresses, shape, bits in re.findall(pattern, plan):
        size = math.prod(map(int, re.findall(r"\d+", shape))) * int(bits) // 8
        ends += [int(address) + size for address in re.findall(r"%c(\d+)_i64", addresses)]
    return max(ends)


def scalar_loops(plan: str) -> int:
    """Counts the loops that go through a tile or more, one element at a time."""
    lengths = re.findall(r"scf\.for \S+ = \S+ to %c(\d+)\w* step %c1(?:_\w+)? ", plan)
    return sum(int(length) >= TILE for length in lengths)


def verdict(source: ASTSource) -> tuple[bool, str, float]:
    """Returns whether the kernel suits the 910B, a description, and the compile's CPU seconds."""
    start = sum(os.times()[:4])
    try:
        plan = memory_plan(source)
    except Exception as error:
        return False, f"does not compile: {error} {error.__cause__ or ''}", 0
    used, loops = buffer_bytes(plan), scalar_loops(plan)
    text = f"{used >> 10} KiB of the buffer, {loops} scalar loops"
    return 0 < used <= BUFFER_BYTES and not loops, text, sum(os.times()[:4]) - start


@triton.jit
def _scalar_loop(logits: tl.tensor) -> None:
    at = logits + tl.arange(0, 128)
    tl.store(at, tl.cumsum(tl.load(at), 0))


@triton.jit
def _overflow(logits: tl.tensor) -> None:
    at = logits + tl.arange(0, 65536)
    tl.store(at, tl.load(at) - tl.max(tl.load(at), 0))


def _start_up(dtype: torch.dtype, spec: WarmupSpec) -> None:
    device = torch.device("cpu")
    for call in warmup_calls(MAX_VOCAB, dtype, device, spec=spec):
        call(TritonBackend(device))


def _verdict_at(index: int) -> tuple[bool, str, float]:
    return verdict(VARIANTS[index])


STARTS = {
    "bf16": (
        torch.bfloat16,
        WarmupSpec(method="coupled", draft_mode=DraftMode.ARGMAX, token_dtype=INT32),
    ),
    "bf16 with sampled drafts": (
        torch.bfloat16,
        WarmupSpec(draft_mode=DraftMode.ADAPTIVE, token_dtype=INT32),
    ),
    "fp16": (torch.float16, WarmupSpec()),
    "fp32": (torch.float32, WarmupSpec()),
    "an fp32 head": (
        torch.float32,
        WarmupSpec(draft_mode=DraftMode.ADAPTIVE, draft_dtype=torch.bfloat16),
    ),
}

if __name__ == "__main__":
    for faulty, sign in ((_scalar_loop, "1 scalar loops"), (_overflow, "overflow")):
        sound, text, _ = verdict(*launched_by({sign: partial(faulty[(1,)], torch.empty(1))})[sign])
        if sound or sign not in text:
            sys.exit(f"this check misses {faulty.__name__}: {text}")
    by_start = launched_by({name: partial(_start_up, *start) for name, start in STARTS.items()})
    VARIANTS = [source for sources in by_start.values() for source in sources]
    with ProcessPoolExecutor(mp_context=get_context("fork")) as pool:
        verdicts = dict(zip(VARIANTS, pool.map(_verdict_at, range(len(VARIANTS))), strict=True))
    for name, sources in by_start.items():
        print(f"{name}: {sum(verdicts[source][2] for source in sources):.1f} s")
        for source in sources:
            sound, text, seconds = verdicts[source]
            print("  ok  " if sound else "  FAIL", label(source), f"{text}, {seconds:.1f} s")
    sys.exit(not VARIANTS or not all(sound for sound, *_ in verdicts.values()))
