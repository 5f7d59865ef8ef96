"""Runs the drafting policy in the scheduler, whose orders reach every TP rank alike."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import ModelRunnerOutput

from ascend_spec.hosts.channel import add_orders, report_in
from ascend_spec.hosts.log import logger
from ascend_spec.hosts.patching import override
from ascend_spec.hosts.scheduler import FaultScheduler
from ascend_spec.ops.interface import Method
from ascend_spec.options import KEY
from ascend_spec.step.collapse import CollapseAlarm
from ascend_spec.step.policy import Choice, DraftPolicy

_REMEDY = (
    "Replies are exact, but probably slower than without speculation. Check the pair with "
    '`ascend-spec doctor --weights`, or set "draft_len_schedule": "auto" to draft while it pays.'
)


class SteeringScheduler(FaultScheduler):
    @override
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._start_policy(self._plan.sampled_drafts)
        self._alarm = CollapseAlarm()
        self._choice = self._policy.settled  # The last that was ordered,
        self._orders_given = self._changed_at = 0  # and since when.
        self._under_way: dict[int, tuple[int, Choice]] = {}  # Each step's number and drafts.
        self._agreed_len, self._last_output_time = self.num_spec_tokens, 0.0
        self._setup: Mapping[str, Any] | None = None
        self._status: dict[str, Any] | None = None
        self._dictated: tuple[Choice, Method | None] | None = None

    def dictate_drafts(self, choice: Choice, rule: Method | None) -> None:
        """For measuring, from the next step on. A reply whose rule changes need not be exact."""
        self._dictated = choice, rule

    def _fixed_length(self, batch_size: int) -> int:
        """Without "auto"."""
        raise NotImplementedError

    def _order_drafts(self, step: SchedulerOutput) -> int:
        """Returns how many the worker will make at the end of this step."""
        wish, rule = self._dictated or (self._policy.choose(len(step.num_scheduled_tokens)), None)
        choice = wish
        if self._plan.ranks_share_a_length:
            choice = wish._replace(length=self._agreed_len)
        self._orders_given += 1
        self._under_way[id(step)] = self._orders_given, self._choice
        if choice != self._choice:
            self._choice, self._changed_at = choice, self._orders_given
        add_orders(
            step,
            draft_len=choice.length,
            proposed_len=wish.length,
            sampled_drafts=choice.sampled and choice.length > 0,
            rule=rule,
            asks_for_setup=self._setup is None,
        )
        return choice.length

    @override
    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> Any:
        if report := report_in(model_runner_output):
            if report.agreed_len is not None:
                self._agreed_len = report.agreed_len
            if report.setup and self._setup is None:
                self._setup = report.setup
                if self._plan.sampled_drafts and not report.setup["samples"]:
                    self._start_policy(samples=False)
        if under_way := self._under_way.pop(id(scheduler_output), None):
            if self.num_spec_tokens:
                self._observe(scheduler_output, model_runner_output, *under_way)
            self._note_the_status()
        return super().update_from_output(scheduler_output, model_runner_output)

    def _start_policy(self, samples: bool) -> None:
        def lengths_at(batch_size: int) -> Sequence[int]:
            auto = self._plan.auto_length
            return self._plan.lengths if auto else [self._fixed_length(batch_size)]

        self._kinds = (True, False) if samples and self._plan.by_choice else (samples,)
        self._policy = DraftPolicy(lengths_at, self.num_spec_tokens, self._kinds)

    def _observe(
        self, step: SchedulerOutput, output: ModelRunnerOutput, number: int, verified: Choice
    ) -> None:
        now = time.perf_counter()
        seconds, self._last_output_time = now - self._last_output_time, now
        drafts, scheduled = step.scheduled_spec_decode_tokens, step.num_scheduled_tokens
        arrivals = {request.req_id for request in step.scheduled_new_reqs}
        accepted = {
            request_id: min(len(tokens) - 1, verified.length)
            for request_id, tokens in zip(output.req_ids, output.sampled_token_ids, strict=False)
            if tokens
            and request_id not in arrivals
            and scheduled.get(request_id) == 1 + len(drafts.get(request_id, ()))
        }
        if not (accepted and verified.sampled in self._kinds):
            return
        # Steps overlap, so a step's time is its own only if those around it draft alike.
        is_timed = len(accepted) == len(scheduled) and self._changed_at <= number - 2
        self._policy.observe(verified, [*accepted.values()], seconds if is_timed else None)
        if not (self._plan.auto_length or self._dictated):
            drafted = len(accepted.keys() & drafts.keys())
            if finding := self._alarm.add(drafted, sum(accepted.values())):
                logger.warning("%s: %s %s", KEY, finding, _REMEDY)

    def _note_the_status(self) -> None:
        if self._setup is None:
            return
        plan, (length, sampled) = self._plan, self._policy.settled
        status = {
            "engine": str(self.vllm_config.parallel_config.data_parallel_index),
            "rule": "host" if self._setup["backend"] == "host" else plan.method,
            "backend": self._setup["backend"],
            "draft_len": self._agreed_len if plan.ranks_share_a_length else length,
            "sampled_drafts": sampled,
        }
        if status != self._status:
            self._status = self._unreported_status = status
