"""Keeps a seeded request's text across a preemption, under the rules where drafts shape it.

The host resumes with a step that has no drafts, and so draws the next token with other random
numbers than a step with drafts would. Here that step gives the request's last token again instead,
unseen by the client, and the next step has the drafts that the preemption dropped.
"""

from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

from ascend_spec.hosts.channel import add_orders, orders_in
from ascend_spec.hosts.patching import Mixin, override
from ascend_spec.hosts.plan import Plan


class SeedKeepingScheduler(Mixin):
    HOST = "vllm.v1.core.sched.scheduler:Scheduler"

    @override
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # In a pipeline, an output from before the preemption may arrive after the resumption.
        in_order = self.vllm_config.parallel_config.pipeline_parallel_size == 1
        plan: Plan = Plan.of(self.vllm_config)
        self._takes_tokens_back = in_order and not (plan.rule == "coupled" or plan.by_choice)
        self._taken_back: dict[str, int] = {}
        self._given_again: set[str] = set()

    @override
    def _preempt_request(self, request: Request, *args: Any, **kwargs: Any) -> None:
        super()._preempt_request(request, *args, **kwargs)
        self._take_last_token_back(request)

    @override
    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        step: SchedulerOutput = super().schedule(*args, **kwargs)
        if not self._taken_back:
            return step
        given = {}
        for request_id, token_id in [*self._taken_back.items()]:
            request: Request | None = self.requests.get(request_id)
            scheduled = step.num_scheduled_tokens.get(request_id)
            if request is None:
                del self._taken_back[request_id]
            elif scheduled and request.num_computed_tokens - scheduled < request.num_tokens:
                given[request_id] = token_id
        add_orders(step, given_tokens=given)
        return step

    @override
    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> Any:
        self._given_again = set(orders_in(scheduler_output).given_tokens)
        for request_id in self._given_again:  # They came with its first token.
            model_runner_output.prompt_logprobs_dict.pop(request_id, None)
            getattr(model_runner_output, "prompt_token_id_logprobs_dict", {}).pop(request_id, None)
        return super().update_from_output(scheduler_output, model_runner_output)

    @override
    def _update_request_with_output(
        self, request: Request, new_token_ids: list[int], *args: Any, **kwargs: Any
    ) -> tuple[list[int], bool]:
        token_id = self._taken_back.pop(request.request_id, None)
        is_repeat = request.request_id in self._given_again
        if token_id is not None and not is_repeat:  # This output was under way at the preemption.
            request.append_output_token_ids(token_id)
        emitted, stop = super()._update_request_with_output(request, new_token_ids, *args, **kwargs)
        if request.status == RequestStatus.PREEMPTED:
            self._take_last_token_back(request)
        return [] if is_repeat else emitted, stop

    def _take_last_token_back(self, request: Request) -> None:
        params = request.sampling_params
        if (
            self._takes_tokens_back
            and params.seed is not None
            and params.temperature > 0
            and request.num_output_tokens
            and not (request.resumable or request.request_id in self._taken_back)
        ):
            request._all_token_ids.pop()
            self._taken_back[request.request_id] = request._output_token_ids.pop()
