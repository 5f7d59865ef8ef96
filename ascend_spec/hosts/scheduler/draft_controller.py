"""Chooses each step's drafts in the scheduler, whose choice reaches every TP rank alike."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import ModelRunnerOutput

from ascend_spec.build import build_id
from ascend_spec.hosts.log import logger
from ascend_spec.hosts.messages import EngineStatus, configure_step, report_in
from ascend_spec.hosts.planning.plan import Plan
from ascend_spec.hosts.releases import installed
from ascend_spec.hosts.scheduler.traffic_tally import cut_by_grammar
from ascend_spec.ops.interface import Method
from ascend_spec.options import KEY
from ascend_spec.policy.choice import Choice
from ascend_spec.policy.collapse import CollapseAlarm
from ascend_spec.policy.draft_policy import DraftPolicy
from ascend_spec.policy.schedule import AUTO, Shape
from ascend_spec.policy.traffic import TIMED_METRICS

_REMEDY = (
    "Replies are exact, but probably slower than without speculation. Check the pair with "
    '`ascend-spec doctor --weights`, or set "draft_len_schedule": "auto" to draft while it pays.'
)
_RESCUED = (
    "few of the drafter's drafts are accepted, so long matches in each request's own context now "
    "replace them, while that is faster. Check the pair with `ascend-spec doctor --weights`."
)


class DraftController:
    """Runs the drafting policy, and feeds it each step's acceptance and time."""

    def __init__(
        self,
        plan: Plan,
        num_spec_tokens: int,
        host_lengths: Sequence[int] | None = None,  # By batch size, if the host varies them.
        engine: str = "0",
        clock: Callable[[], float] = time.perf_counter,
        method: str = "none",
    ) -> None:
        self.plan, self.num_spec_tokens, self._host_lengths = plan, num_spec_tokens, host_lengths
        self._engine, self._clock = engine, clock
        self._setup = {
            "build": build_id(),
            "host": installed("vllm-ascend") or "",
            "method": method,
            "passes": str(plan.num_passes),
            "schedule": AUTO if plan.auto_length else "table" if plan.schedule else "none",
        }
        self._timed = defaultdict[Shape, np.ndarray](lambda: np.zeros(len(TIMED_METRICS)))
        self._kinds = plan.kinds_of_draft
        self._policy = DraftPolicy(self._shapes_at, plan.shape_of(), self._kinds, plan.rescues)
        self._alarms = defaultdict[Shape, CollapseAlarm](CollapseAlarm)  # Shorter ones gain less.
        self._all_shapes, self._has_told_of_a_rescue = plan.shapes, False
        self.choice = self._policy.settled  # That of the last step,
        self._num_steps = self._changed_at = 0  # and since when.
        self._under_way: dict[int, tuple[int, Choice]] = {}  # Each step's number and drafts.
        self._agreed, self._last_output_time = plan.shape_of(), 0.0
        self._forced: tuple[Choice, Method | None] | None = None

    @property
    def keeps_contexts(self) -> bool:
        """Returns whether the workers must follow each request's tokens, for lookup."""
        return self.plan.has_lookup_shapes or self._policy.has_faded

    def force_drafts(self, choice: Choice, rule: Method | None) -> None:
        """Overrules the policy from now on, for `tune`. A reply whose rule changes is not exact."""
        self._forced = choice, rule

    def configure(self, step: SchedulerOutput) -> int:
        """Tells the workers which drafts to make at the end of this step, and returns how many."""
        wish, rule = self._forced or (self._policy.choose(len(step.num_scheduled_tokens)), None)
        choice = wish.shaped(self._agreed) if self.plan.ranks_share_a_length else wish
        self._num_steps += 1
        self._under_way[id(step)] = self._num_steps, self.choice
        if choice != self.choice:
            self.choice, self._changed_at = choice, self._num_steps
        configure_step(
            step,
            shape=choice.shape,
            proposed=wish.shape,
            sampled_drafts=choice.sampled and choice.length > 0,
            rule=rule,
        )
        return choice.length

    def observe(self, step: SchedulerOutput, output: ModelRunnerOutput) -> Shape:
        """Learns from a finished step, and returns the shape of the drafts that it verified."""
        if (report := report_in(output)) and report.agreed is not None:
            self._agreed = report.agreed
        number, verified = self._under_way.pop(id(step), (0, self.choice))
        if number and self.num_spec_tokens:
            self._learn(step, output, number, verified)
        if self._policy.settled.replaces and not self._has_told_of_a_rescue:
            self._has_told_of_a_rescue = True
            logger.warning("%s: %s", KEY, _RESCUED)
        return verified.shape

    def status(self) -> EngineStatus:
        plan, settled = self.plan, self._policy.settled
        if not self._num_steps:
            settled = settled.shaped(self._shapes_at(1)[-1])
        elif plan.ranks_share_a_length:
            settled = settled.shaped(self._agreed)
        return EngineStatus(
            engine=self._engine,
            build=build_id(),
            rule=plan.requested_rule if plan.serves_sampling else "host",
            backend=plan.backend if plan.serves_sampling else "host",
            draft_len=settled.length,
            lookup_drafts=settled.lookups,
            sampled_drafts=settled.sampled,
            replaces_drafts=settled.replaces,
            time_ratios=plan.time_ratios if plan.serves_sampling else {},
            setup=self._setup,
            fallbacks=[*plan.fallbacks],
        )

    def take_timed(self) -> dict[str, list[float]]:
        """Returns the sums over the steps that "auto" has timed since the last call, by shape."""
        timed = {str(shape): sums.tolist() for shape, sums in self._timed.items()}
        self._timed.clear()
        return timed

    def _shapes_at(self, batch_size: int) -> Sequence[Shape]:
        """Returns the shapes among which the policy may choose at this batch size."""
        plan = self.plan
        if plan.auto_length:
            return self._all_shapes
        if self._host_lengths:
            return [plan.shape_of(int(self._host_lengths[batch_size]))]
        return [plan.shape_of(plan.schedule.draft_len(batch_size) if plan.schedule else None)]

    def _learn(
        self, step: SchedulerOutput, output: ModelRunnerOutput, number: int, verified: Choice
    ) -> None:
        now = self._clock()
        seconds, self._last_output_time = now - self._last_output_time, now
        if self.plan.is_offline and not self.plan.auto_length:
            seconds = 1.0  # Ranks that each have a scheduler must choose alike.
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
        if is_timed and self.plan.auto_length:
            tokens = len(accepted) + sum(accepted.values())
            self._timed[verified.shape] += 1, len(accepted), tokens, seconds
        if not (self.plan.auto_length or self._forced):
            # A draft that a grammar has cut says nothing against the drafter.
            cut = cut_by_grammar(step)
            drafted = sum(len(drafts.get(name, ())) > cut.get(name, 0) for name in accepted)
            if finding := self._alarms[verified.shape].add(drafted, sum(accepted.values())):
                logger.warning("%s: %s %s", KEY, finding, _REMEDY)
