"""Tells the KV pool's guard of NaN in a pipeline's stage that has no logits, by its output."""

from typing import Any

from vllm.distributed import get_pp_group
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
            self.state.reporter.note_passed_on(output.tensors.values())
        return output
