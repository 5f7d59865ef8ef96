"""Keeps the drafter in CPU memory during a sleep at level 2, which discards all weights.

A reload brings back the target's alone. The drafter returns as the weights wake, so one that is
loaded after that keeps its new values.
"""

import bisect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from vllm_ascend.device_allocator.camem import CaMemAllocator
from vllm_ascend.worker.worker import NPUWorker

from ascend_spec.hosts.patching import Stock, override
from ascend_spec.hosts.worker.state import WorkerWrapper


class KeepsTheDrafter(WorkerWrapper):
    HOST = NPUWorker
    _saved: tuple[tuple[Tensor, Tensor], ...] = ()

    @override
    def sleep(self, stock: Stock, level: int = 1) -> None:
        if level == 2 and not self._saved:
            self._saved = tuple((t, t.to("cpu", copy=True)) for t in self._lost_tensors())
        stock(level)

    @override
    def wake_up(self, stock: Stock, tags: list[str] | None = None) -> None:
        stock(tags)
        if tags is None or "weights" in tags:
            with torch.inference_mode():
                for tensor, copy in self._saved:
                    tensor.copy_(copy)
            self._saved = ()

    def _lost_tensors(self) -> list[Tensor]:
        """Returns the drafter's and the plugin's tensors among the weights, less the target's.

        Parameters and buffers are not enough: MLA, for one, derives plain tensors from its weights.
        """
        runner, pool = self.host.model_runner, CaMemAllocator.get_instance().pointer_to_data
        starts = sorted(pool)
        of_target = {p.untyped_storage().data_ptr() for p in runner.get_model().parameters()}

        def is_lost(address: int) -> bool:
            start = starts[bisect.bisect_right(starts, address) - 1]
            is_inside = start <= address < start + pool[start].handle[1]
            return is_inside and pool[start].tag == "weights" and address not in of_target

        roots = [getattr(runner, "drafter", None), self.state]
        found = _tensors_in(roots, seen={id(runner), id(runner.vllm_config)})
        return [tensor for tensor in found if is_lost(tensor.untyped_storage().data_ptr())]


def _tensors_in(value: Any, seen: set[int]) -> Iterator[Tensor]:
    if id(value) in seen:
        return
    seen.add(id(value))
    package = type(value).__module__
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(part, seen)
    elif package.startswith("vllm.config"):  # A config leads to the target's layers.
        return
    elif isinstance(value, torch.nn.Module) or package.startswith(("vllm", "ascend_spec")):
        yield from _tensors_in(getattr(value, "__dict__", None), seen)
