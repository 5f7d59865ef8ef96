"""Lowers the kernels as far as the 910B's memory plan, and judges that. See compile_kernels.sh."""

import math
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import ascendnpuir
import torch
import triton
import triton.language as tl
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import mangle_type

from ascend_spec.backends import trial_calls
from ascend_spec.ops.noise import TILE
from ascend_spec.ops.triton_backend.backend import MAX_VOCAB, TritonBackend

CHIP = "Ascend910B3"
TIMEOUT_S = 120
BUFFER_BYTES = 192 << 10
COMPILER = Path(ascendnpuir.__file__).parent / "bin" / "bishengir-compile"
STAGES = ("auto-multi-buffer", "auto-bind-sub-block", "hfusion-compile", "hivm-compile")


@dataclass(frozen=True, eq=False)
class Variant:
    kernel: Any
    types: dict[str, str]
    constants: dict[str, int]

    def __str__(self) -> str:
        dtypes = [self.types[name][1:] for name in ("logits", "q_logits") if name in self.types]
        return f"{self.kernel.__name__}({', '.join(dtypes)})"


class Recorder(TritonBackend):
    """Collects what the back end would launch, so that this list cannot drift from it."""

    def __init__(self) -> None:
        self.variants: dict[str, Variant] = {}

    def _launch(self, kernel: Any, items: int, args: dict[str, Any]) -> None:
        types = {name: mangle_type(args[name]) for name in kernel.arg_names if not name.isupper()}
        constants = {name: args[name] for name in kernel.arg_names if name.isupper()}
        variant = Variant(kernel, types, constants)
        self.variants[str(variant)] = variant


def memory_plan(variant: Variant) -> str:
    target = GPUTarget("npu", CHIP, 0)
    backend, context, stages = make_backend(target), ir.context(), {}
    options = backend.parse_options({})
    backend.add_stages(stages, options)
    ir.load_dialects(context)
    code = ASTSource(variant.kernel, variant.types, variant.constants).make_ir(
        options, backend.get_codegen_implementation(), backend.get_module_map(), context
    )
    metadata = {**vars(options), "hash": "offline", "target": target}
    for stage in ("ttir", "ttadapter"):
        code = stages[stage](code, metadata)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "in.mlir").write_text(re.sub(r', mix_mode\s*=\s*"\w*"', "", code))
        flags = [f"--enable-{stage}=true" for stage in (*STAGES, "triton-kernel-compile")]
        if variant.types["logits"] != "*bf16":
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
    """Loops that take a tile or more, one element at a time."""
    lengths = re.findall(r"scf\.for \S+ = \S+ to %c(\d+)\w* step %c1(?:_\w+)? ", plan)
    return sum(int(length) >= TILE for length in lengths)


def verdict(variant: Variant) -> tuple[bool, str]:
    try:
        plan = memory_plan(variant)
    except Exception as error:
        return False, f"does not compile: {error} {error.__cause__ or ''}"
    used, loops = buffer_bytes(plan), scalar_loops(plan)
    sound = 0 < used <= BUFFER_BYTES and not loops
    return sound, f"{used >> 10} KiB of the buffer, {loops} scalar loops"


@triton.jit
def _scalar_loop(logits: tl.tensor) -> None:
    at = logits + tl.arange(0, 128)
    tl.store(at, tl.cumsum(tl.load(at), 0))


@triton.jit
def _overflow(logits: tl.tensor) -> None:
    at = logits + tl.arange(0, 65536)
    tl.store(at, tl.load(at) - tl.max(tl.load(at), 0))


def launched_variants() -> list[Variant]:
    recorder = Recorder()
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        for call in trial_calls(MAX_VOCAB, dtype, torch.device("cpu")):
            call(recorder)
    return list(recorder.variants.values())


def _verdict_at(index: int) -> tuple[bool, str]:
    return verdict(VARIANTS[index])


if __name__ == "__main__":
    for faulty, sign in ((_scalar_loop, "1 scalar loops"), (_overflow, "overflow")):
        sound, text = verdict(Variant(faulty, {"logits": "*fp32"}, {}))
        if sound or sign not in text:
            sys.exit(f"this check misses {faulty.__name__}: {text}")
    VARIANTS = launched_variants()
    with ProcessPoolExecutor(mp_context=get_context("fork")) as pool:
        verdicts = list(pool.map(_verdict_at, range(len(VARIANTS))))
    for variant, (sound, text) in zip(VARIANTS, verdicts, strict=True):
        print("ok  " if sound else "FAIL", variant, text)
    sys.exit(not all(sound for sound, _ in verdicts))
