"""Tells the KV pool's guard of NaN in a pipeline's stage that has no logits, by its output."""

from typing import Any

import torch
from torch import Tensor
from vllm.distributed import get_pcp_group, get_pp_group, get_tp_group
from vllm.sequence import IntermediateTensors
from vllm_ascend.worker.v2.model_runner import NPUModelRunner

from ascend_spec.hosts.patching import Stock, override
from ascend_spec.hosts.worker.state import WorkerWrapper


class WatchesItsOutput(WorkerWrapper):
    HOST = NPUModelRunner

    def fits(self) -> bool:
        return self.state.plan.guards_nan

    @override
    def execute_model(self, stock: Stock, *args: Any, **kwargs: Any) -> Any:
        output = stock(*args, **kwargs)
        is_passed_on = isinstance(output, IntermediateTensors) and not get_pp_group().is_last_rank
        if is_passed_on and not kwargs.get("dummy_run"):
            parts = (part for part in output.tensors.values() if part.is_floating_point())
            total = torch.stack([_summed(part) for part in parts])
            for group in (get_tp_group(), get_pcp_group()):  # A rank may hold only some tokens.
                total = group.all_reduce(total)
            self.state.reporter.note_passed_on(total)
        return output


def _summed(part: Tensor) -> Tensor:
    """CANN first copies the input to the sum's dtype, which only fp16 needs, for its range."""
    return part.sum(dtype=torch.float32 if part.dtype == torch.float16 else None).float()
