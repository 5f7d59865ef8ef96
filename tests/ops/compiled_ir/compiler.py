"""Compiles a kernel as far as the NPU's memory plan. The last stage is not in the wheel."""

import hashlib
import math
import re
import subprocess
import tempfile
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import ascendnpuir
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend

_PROGRAMS = Path(ascendnpuir.__file__).parent / "bin"
_CACHE = Path(__file__).parents[3] / ".cache" / "compiled_ir"
_TIMEOUT_S = 300


@dataclass(frozen=True)
class Chip:
    name: str
    suffix: str = ""  # Of its programs in the wheel.

    def __str__(self) -> str:
        return self.name

    @property
    def target(self) -> GPUTarget:
        return GPUTarget("npu", self.name, 0)


A2, A5 = Chip("Ascend910B3"), Chip("Ascend910_9589", "-a5")


class CompileError(Exception):
    def __init__(self, kernel: str, cause: str) -> None:
        super().__init__(f"{kernel}: {cause}")
        self.kernel = kernel


def final_ir(source: ASTSource, chip: Chip = A2, **options: object) -> str:
    """Returns the IR with its buffers' addresses, in MLIR's generic form."""
    is_a2 = chip is A2  # These defaults are triton-ascend's own for each chip.
    defaults = {"multibuffer": is_a2, "enable_auto_bind_sub_block": is_a2}
    defaults |= {"compile_on_910_95": not is_a2, "enable_select_analysis": not is_a2}
    settings = defaults | options
    stages = {
        "auto-multi-buffer": settings["multibuffer"],
        "auto-bind-sub-block": settings["enable_auto_bind_sub_block"],
        "hfusion-compile": True,
        "hivm-compile": True,
        "triton-kernel-compile": True,
    }
    flags = [f"--enable-{stage}={str(on).lower()}" for stage, on in stages.items()]
    linalg = _to_linalg(source, chip, settings)
    key = hashlib.sha256(repr((linalg, chip, flags, version("ascendnpu-ir"))).encode())
    cached = _CACHE / f"{source.name}-{key.hexdigest()[:16]}.mlir"
    if not cached.exists():
        _CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=_CACHE) as folder:
            _plan_memory(source.name, linalg, chip, flags, Path(folder)).replace(cached)
    return cached.read_text()


def buffer_bytes(text: str) -> int:
    """Returns the end of the highest buffer in the core's Unified Buffer."""
    constants = _constants(text)
    buffer = r'pointer_cast"\((.*?)\).*-> memref<([\dx]*)[a-z]+(\d+), #hivm.address_space<ub>'
    return max(
        int(constants[address]) + math.prod(map(int, re.findall(r"\d+", shape))) * int(bits) // 8
        for addresses, shape, bits in re.findall(buffer, text)
        for address in addresses.split(", ")
    )


def scalar_loops(text: str, at_least: int) -> int:
    """Counts the loops that go through so many elements, one at a time."""
    constants = _constants(text)
    loops = re.findall(r'"scf.for"\(%[\w#]+, (%[\w#]+), (%[\w#]+)', text)
    return sum(
        int(constants.get(end, 0)) >= at_least and constants.get(step) == "1" for end, step in loops
    )


def _constants(text: str) -> dict[str, str]:
    """Returns the kernel's integers by their names."""
    return dict(
        re.findall(
            r'(%\d+) = "[\w.]+constant"\(\) <{value = (\d+) : i',
            text[text.index("hacc.arg_type") :],
        )
    )


def _to_linalg(source: ASTSource, chip: Chip, settings: dict[str, object]) -> str:
    backend, context, stages = make_backend(chip.target), ir.context(), {}
    options = backend.parse_options(settings)
    backend.add_stages(stages, options)
    ir.load_dialects(context)
    backend.load_dialects(context)
    try:
        code = source.make_ir(
            options, backend.get_codegen_implementation(), backend.get_module_map(), context
        )
        for stage in ("ttir", "ttadapter"):
            code = stages[stage](code, {**vars(options), "hash": "offline", "target": chip.target})
    except Exception as error:
        cause = getattr(error, "stderr", None) or error.__cause__ or ""
        raise CompileError(source.name, f"{error} {cause}") from error
    return re.sub(r', mix_mode\s*=\s*"\w*"', "", code)


def _plan_memory(name: str, linalg: str, chip: Chip, flags: list[str], folder: Path) -> Path:
    def run(program: str, *args: str) -> subprocess.CompletedProcess[str]:
        command = [_PROGRAMS / f"bishengir-{program}{chip.suffix}", *args]
        return subprocess.run(
            command, cwd=folder, capture_output=True, text=True, timeout=_TIMEOUT_S
        )

    (folder / "in.mlir").write_text(linalg)
    # It always exits with 1, for want of its last stage.
    done = run("compile", "in.mlir", f"--target={chip.name}", *flags, "--save-temps=.", "-o", "out")
    if not (folder / "module.hivm.opt.mlir").exists():
        raise CompileError(name, done.stderr[:2000])
    generic = "--mlir-print-op-generic", "--mlir-print-local-scope"
    run("opt", "module.hivm.opt.mlir", *generic, "-o", "generic.mlir").check_returncode()
    return folder / "generic.mlir"
