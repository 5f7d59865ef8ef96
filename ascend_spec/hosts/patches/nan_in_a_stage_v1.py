"""Tells the KV pool's guard of NaN by the model's output, where the pool saves before any logits.

That is so in a pipeline's earlier stages, and in every stage of an engine that does not speculate.
"""

from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves
from vllm.distributed import get_pp_group, get_tp_group
from vllm.sequence import IntermediateTensors
from vllm.v1.core.sched.output import SchedulerOutput
from vllm_ascend.worker.model_runner_v1 import NPUModelRunner

from ascend_spec.hosts.patching import Stock, override
from ascend_spec.hosts.worker.state import WorkerWrapper


class WatchesItsOutput(WorkerWrapper):
    HOST = NPUModelRunner
    _num_tokens = 0  # It stays 0 in a dummy run.

    def fits(self) -> bool:
        saves_later = self.host.speculative_config is not None and get_pp_group().is_last_rank
        return self.state.plan.guards_nan and not saves_later

    @override
    def execute_model(
        self, stock: Stock, scheduler_output: SchedulerOutput, *args: Any, **kwargs: Any
    ) -> Any:
        self._num_tokens = scheduler_output.total_num_scheduled_tokens
        try:
            return stock(scheduler_output, *args, **kwargs)
        finally:
            self._num_tokens = 0

    @override
    def _model_forward(self, stock: Stock, num_tokens_padded: int, *args: Any, **kw: Any) -> Any:
        output = stock(num_tokens_padded, *args, **kw)
        if self._num_tokens:
            parts = output.tensors if isinstance(output, IntermediateTensors) else output
            self.state.reporter.note_passed_on(
                self._without_padding(part, num_tokens_padded) for part in tree_leaves(parts)
            )
        return output

    def _without_padding(self, part: Tensor, num_tokens_padded: int) -> Tensor:
        """Padding may hold anything. Under sequence parallelism a rank has only its share."""
        first = get_tp_group().rank_in_group * len(part) if len(part) < num_tokens_padded else 0
        return part[: max(self._num_tokens - first, 0)]
