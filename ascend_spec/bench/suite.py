"""Runs the cases on the device that is there."""

import os
import platform
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from tqdm import tqdm

from ascend_spec import emulator
from ascend_spec.backends import choose_backend
from ascend_spec.bench import run
from ascend_spec.bench.workloads import CASES, make_workload
from ascend_spec.hosts.device import device_has_nan
from ascend_spec.hosts.releases import adapter_name, installed
from ascend_spec.ops.interface import Backend
from ascend_spec.ops.torch_backend import TorchBackend
from ascend_spec.tools import ToolError

FORMAT_VERSION = 1


@dataclass
class Suite:
    device: torch.device
    with_host: bool
    wanted: Sequence[str]  # The names of the back ends to run.
    vocab: int
    num_drafts: int
    dtype: str
    notes: list[str] = field(default_factory=list)
    results: list[dict[str, Any]] = field(default_factory=list)

    def run(self, cases: Sequence[str], sizes: Sequence[int], counted_sizes: Sequence[int]) -> None:
        dtype, standalone = getattr(torch, self.dtype), None
        if self.with_host:
            standalone = import_module(f"ascend_spec.hosts.{adapter_name()}.standalone")
        backends = [backend for backend in self._backends(dtype) if backend.name in self.wanted]
        if not (standalone and standalone.PLUGIN_APPLIES_PENALTIES):
            if penalised := [name for name in cases if CASES[name].history]:
                self.notes.append(f"Left out, as they need host 0.23: {', '.join(penalised)}.")
            cases = [name for name in cases if name not in penalised]
            if not cases:
                raise ToolError("these cases run beside host 0.23 alone.")
        jobs = [(name, size) for name in cases for size in sorted({*sizes, *counted_sizes})]
        for name, size in tqdm(jobs, desc="benchmarking", unit="case"):
            work = make_workload(CASES[name], size, self.num_drafts, self.vocab, dtype, self.device)
            calls = run.contenders(work, backends, standalone)
            timed = {
                who: call for who, call in calls.items() if not self._interpreted(who, standalone)
            }
            counted = {
                who: call for who, call in calls.items() if who in ("host", "torch", "triton")
            }
            with torch.inference_mode():
                result = {
                    "case": name,
                    "batch_size": size,
                    "logits_bytes": work.logits.nbytes,
                    "milliseconds": run.milliseconds(timed, self.device) if size in sizes else {},
                }
            result["counts"] = run.counts(counted) if size in counted_sizes else {}
            self.results.append(result)

    def report(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "device": self._device_name(),
            "emulated": emulator.is_active(),
            "torch": torch.__version__,
            "host": f"vllm-ascend {installed('vllm-ascend')}" if self.with_host else "none",
            "vocab": self.vocab,
            "num_drafts": self.num_drafts,
            "dtype": self.dtype,
            "notes": self.notes,
            "results": self.results,
        }

    def _backends(self, dtype: torch.dtype) -> list[Backend]:
        if self.device.type != "cpu":
            has_nan = self.device.type != "npu" or device_has_nan()
            choice = choose_backend("auto", self.vocab, dtype, self.device, has_nan=has_nan)
            self.notes += [choice.warning] if choice.warning else []
            return [TorchBackend(), *([choice.backend] if choice.backend.name != "torch" else [])]
        self.notes.append("These are CPU timings, and say nothing about an NPU.")
        if "triton" not in self.wanted or not find_spec("triton"):
            return [TorchBackend()]
        self.notes.append("Triton kernels are interpreted here, so they are counted and not timed.")
        os.environ["TRITON_INTERPRET"] = "1"
        from ascend_spec.ops.triton_backend.backend import MAX_VOCAB, TritonBackend

        return [TorchBackend(), *([TritonBackend(self.device)] if self.vocab <= MAX_VOCAB else [])]

    def _interpreted(self, contender: str, standalone: Any) -> bool:
        triton = standalone.HOST_NEEDS_TRITON if contender == "host" else "triton" in contender
        return triton and self.device.type == "cpu"

    def _device_name(self) -> str:
        if self.device.type != "cpu":
            return str(torch.get_device_module(self.device).get_device_name(self.device))
        capability = torch.backends.cpu.get_cpu_capability()
        return f"{platform.machine()} CPU ({capability}, threads: {torch.get_num_threads()})"
