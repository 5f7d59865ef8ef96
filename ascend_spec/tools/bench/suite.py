"""Runs the cases on the device that is there."""

import itertools
import os
import platform
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

from ascend_spec import emulator
from ascend_spec.hosts.releases import adapter_name, installed
from ascend_spec.hosts.worker.device import device_has_nan
from ascend_spec.ops.interface import Backend
from ascend_spec.ops.torch_backend import TorchBackend
from ascend_spec.tools.bench import run
from ascend_spec.tools.bench.counting import CORES, count_work, kernels_stubbed
from ascend_spec.tools.bench.render import Tables, heading
from ascend_spec.tools.bench.run import Call
from ascend_spec.trial.backends import choose_backend
from ascend_spec.trial.workloads import CASES, Case, make_workload

FORMAT_VERSION = 1
_SHORT_ROW = 256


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

    def run(
        self,
        cases: Sequence[str],
        sizes: Sequence[int],
        counted_sizes: Sequence[int],
        write: Callable[[str], None],  # Takes each line as it is ready.
    ) -> None:
        self._dtype = getattr(torch, self.dtype)
        self._standalone: Any = None
        if self.with_host:
            self._standalone = import_module(f"ascend_spec.hosts.{adapter_name()}.standalone")
        self._backends = [found for found in self._find_backends() if found.name in self.wanted]
        if not self.with_host and any(CASES[name].logprobs for name in cases):
            self.notes.append("Without a host, which works them out, no case includes logprobs.")
        write(heading(self.report()))
        tables, interpreted = Tables(write), self.device.type == "cpu" and self._has_kernels()
        for kind, measure, wanted_sizes in (
            ("milliseconds", self._milliseconds, sizes),
            ("cpu_microseconds", self._cpu_microseconds, counted_sizes if interpreted else ()),
            ("counts", self._counts, counted_sizes),
        ):
            for name, size in itertools.product(cases, sorted(set(wanted_sizes))):
                if figures := measure(CASES[name], size):
                    result = self._result(name, size)
                    result[kind] = figures
                    tables.add(result, kind)

    def _milliseconds(self, case: Case, size: int) -> dict[str, float]:
        with torch.inference_mode():
            makers = self._contenders(case, size, self.vocab, self._backends)
            calls = {who: make() for who, make in makers.items() if not self._interpreted(who)}
            return run.milliseconds(calls, self.device) if len(calls) > 1 else {}

    def _cpu_microseconds(self, case: Case, size: int) -> dict[str, float]:
        """Returns the CPU time of each interpreted contender, with its kernels stubbed.

        The rows are so short that an operator's time is that of its launch.
        """
        if case.logprobs:  # It would index by the tokens that no kernel has written.
            return {}
        # A back end remembers its binaries, so these are apart from the ones that are counted.
        kernels = [self._interpreted_backend()]
        with torch.inference_mode():
            makers = self._contenders(case, size, _SHORT_ROW, kernels)
            calls = {who: make() for who, make in makers.items() if self._interpreted(who)}
            with kernels_stubbed():
                times = run.milliseconds(calls, self.device)
        return {who: 1000 * ms for who, ms in times.items()}

    def _counts(self, case: Case, size: int) -> dict[str, dict[str, float]]:
        counts, share = {}, self._logits_bytes(size) / CORES
        for who, make in self._contenders(case, size, self.vocab, self._backends).items():
            if who != "floor":
                call = make()
                if case.needs_the_step or who != "triton":
                    call()  # The first step uploads what later ones reuse.
                work = count_work(call)
                counts[who] = {**asdict(work), "spread": work.busiest_core_bytes / share}
        return counts

    def _contenders(
        self, case: Case, size: int, vocab: int, backends: list[Backend]
    ) -> dict[str, Callable[[], Call]]:
        work = make_workload(case, size, self.num_drafts, vocab, self._dtype, self.device)
        return run.contenders(work, case.needs_the_step, backends, self._standalone)

    def _result(self, name: str, size: int) -> dict[str, Any]:
        for result in self.results:
            if (result["case"], result["batch_size"]) == (name, size):
                return result
        result = {"case": name, "batch_size": size, "logits_bytes": self._logits_bytes(size)}
        self.results.append(result | {"milliseconds": {}, "cpu_microseconds": {}, "counts": {}})
        return self.results[-1]

    def _logits_bytes(self, size: int) -> int:
        return int(size * (self.num_drafts + 1) * self.vocab * self._dtype.itemsize)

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

    def _find_backends(self) -> list[Backend]:
        if self.device.type != "cpu":
            has_nan = self.device.type != "npu" or device_has_nan()
            choice = choose_backend("auto", self.vocab, self._dtype, self.device, has_nan=has_nan)
            self.notes += [choice.warning] if choice.warning else []
            return [TorchBackend(), *([choice.backend] if choice.backend.name != "torch" else [])]
        self.notes.append("These are CPU timings, and say nothing about an NPU.")
        if "triton" not in self.wanted or not find_spec("triton"):
            return [TorchBackend()]
        self.notes.append("Triton kernels are interpreted here, so they are counted and not timed.")
        os.environ["TRITON_INTERPRET"] = "1"
        return [TorchBackend(), self._interpreted_backend()]

    def _interpreted_backend(self) -> Backend:
        from ascend_spec.ops.triton_backend import TritonBackend

        return TritonBackend(self.device, CORES)

    def _has_kernels(self) -> bool:
        return any(backend.name == "triton" for backend in self._backends)

    def _interpreted(self, who: str) -> bool:
        triton = self._standalone.HOST_NEEDS_TRITON if who == "host" else "triton" in who
        return bool(triton) and self.device.type == "cpu"

    def _device_name(self) -> str:
        if self.device.type != "cpu":
            return str(torch.get_device_module(self.device).get_device_name(self.device))
        capability = torch.backends.cpu.get_cpu_capability()
        return f"{platform.machine()} CPU ({capability}, threads: {torch.get_num_threads()})"
