"""Has the runner copy each step's tokens back in time, while a request has a thinking budget.

The plugin's sampler keeps the budget by them. These releases have no budgets, and would not.
"""

from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm_ascend.worker.model_runner_v1 import NPUModelRunner

from ascend_spec.hosts.patching import Stock, override, set_existing_attrs
from ascend_spec.hosts.worker.state import WorkerWrapper


class ReadsOutputForBudgets(WorkerWrapper):
    HOST = NPUModelRunner

    def fits(self) -> bool:
        return self.state.plan.serves_sampling

    def attach(self) -> None:
        self._always = self.host.input_batch.logitsprocs_need_output_token_ids
        self._budgeted: set[str] = set()
        super().attach()

    @override
    def _update_states(self, stock: Stock, scheduler_output: SchedulerOutput) -> Any:
        self._budgeted -= scheduler_output.finished_req_ids
        for request in scheduler_output.scheduled_new_reqs:
            if (params := request.sampling_params) and params.thinking_token_budget is not None:
                self._budgeted.add(request.req_id)
        is_needed = self._always or bool(self._budgeted)
        set_existing_attrs(self.host.input_batch, logitsprocs_need_output_token_ids=is_needed)
        return stock(scheduler_output)
