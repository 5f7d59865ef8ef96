"""Extends whichever scheduler the host or the user chose."""

import time
from typing import Any

import torch
import torch.distributed as dist
from vllm.distributed import get_pcp_group, get_pp_group, get_tp_group
from vllm.exceptions import VLLMValidationError
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request

from ascend_spec.hosts import traits
from ascend_spec.hosts.messages import EngineStatus, configure_step
from ascend_spec.hosts.patching import Mixin, override, set_existing_attrs
from ascend_spec.hosts.planning.plan import Plan
from ascend_spec.hosts.scheduler.contexts import ContextSlots
from ascend_spec.hosts.scheduler.draft_controller import DraftController
from ascend_spec.hosts.scheduler.draft_trimmer import DraftTrimmer
from ascend_spec.hosts.scheduler.faults import FaultHandler
from ascend_spec.hosts.scheduler.outbox import Outbox
from ascend_spec.hosts.scheduler.quarantine import Quarantine
from ascend_spec.hosts.scheduler.seeds import PreemptionReplayer, SeedSource
from ascend_spec.hosts.validation import RequestValidator


class SpecScheduler(Mixin):
    HOST = Scheduler

    def attach(self, plan: Plan) -> None:
        """Builds the parts. It stands for `__init__`, as the host has built this scheduler."""
        parallel, host_lengths = self.vllm_config.parallel_config, None
        if traits.HAS_LENGTH_BY_BATCH_SIZE.holds():
            host_lengths = self.dynamic_sd_lookup
        speculative = self.vllm_config.speculative_config
        has_peers = parallel.distributed_executor_backend == "external_launcher"
        self.draft_controller = DraftController(
            plan,
            self.num_spec_tokens,
            host_lengths,
            engine=str(parallel.data_parallel_index),
            clock=_first_ranks_time if has_peers and plan.auto_length else time.perf_counter,
            method=speculative.method if speculative else "none",
        )
        self._contexts = ContextSlots(plan, self.scheduler_config.max_num_seqs)
        self._seeds = SeedSource(self.vllm_config, plan.is_offline)
        self._outbox = Outbox(self.draft_controller.take_timed)
        if traits.V1_RUNNER.holds():
            self._tallies = self.log_stats
        if traits.V2_RUNNER.holds():
            self._tallies = self.collect_stats
        self._quarantine = Quarantine(self.kv_cache_manager, plan.guards_nan)
        self._quarantine.attach()
        self.fault_handler = FaultHandler(self, self._quarantine, self._outbox, plan.on_nan)
        self._replayer = PreemptionReplayer(plan, parallel.pipeline_parallel_size)
        self._validator = RequestValidator(self.vllm_config, plan)
        self._validating_clients: set[int] = set()
        if plan.lengths and not host_lengths:
            DraftTrimmer(self, self.draft_controller).attach()

    def greet_frontend(self, client_index: int) -> EngineStatus:
        """Answers the handshake of a frontend that has the plugin, and so validates requests."""
        self._validating_clients.add(client_index)
        return self.draft_controller.status()

    @override
    def add_request(self, request: Request) -> None:
        """Validates the request if its frontend cannot, as vLLM's Rust one loads no plugin."""
        self._seeds.give_seed_to(request)
        super().add_request(request)
        is_validated = request.client_index in self._validating_clients
        is_new = self.requests.get(request.request_id) is request
        if is_new and request.sampling_params is not None and not is_validated:
            try:
                self._validator.validate(request)
            except VLLMValidationError as refusal:
                self.fault_handler.refuse(request, refusal.args[0].removesuffix("."))

    @override
    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        step = super().schedule(*args, **kwargs)
        self._replayer.give_tokens_again(step, self.requests)
        # A sleeping engine counts no request.
        self._quarantine.before_step(step, is_awake=self.get_num_unfinished_requests() > 0)
        return step

    @override
    def _update_after_schedule(self, scheduler_output: SchedulerOutput) -> None:
        if scheduler_output.num_scheduled_tokens:
            length = self.draft_controller.configure(scheduler_output)
            if self.draft_controller.plan.lengths and traits.V2_RUNNER.holds():
                set_existing_attrs(scheduler_output, num_spec_tokens_to_schedule=length)
        super()._update_after_schedule(scheduler_output)
        if self.draft_controller.keeps_contexts:
            replaces = self.draft_controller.choice.replaces
            order = self._contexts.order_for(scheduler_output, self.requests, replaces)
            configure_step(scheduler_output, lookup=order)
        else:
            self._contexts.clear()

    @override
    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        step, output = scheduler_output, model_runner_output
        verified = self.draft_controller.observe(step, output)
        self._outbox.show(self.draft_controller.status())
        # The host skips a finished request, so a failed one's filler token reaches no client.
        self.fault_handler.fail_reported(output)
        self._quarantine.after_step(step)
        self._replayer.note_repeats(step, output)
        if self._tallies:
            self._outbox.tally.count(step, output, self.requests, verified)
        outputs = super().update_from_output(step, output)
        self._outbox.deliver_with(outputs)
        return outputs

    @override
    def _update_request_with_output(
        self, request: Request, new_token_ids: list[int], *args: Any, **kwargs: Any
    ) -> tuple[list[int], bool]:
        is_repeat = self._replayer.before_output(request)
        emitted, stop = super()._update_request_with_output(request, new_token_ids, *args, **kwargs)
        self._replayer.take_back_if_preempted(request)
        return [] if is_repeat else emitted, stop

    @override
    def _preempt_request(self, request: Request, *args: Any, **kwargs: Any) -> None:
        self._quarantine.watch(request.request_id, hold=False)  # Its blocks are needed at once.
        super()._preempt_request(request, *args, **kwargs)
        self._replayer.take_back_if_preempted(request)

    @override
    def _free_blocks(self, request: Request, *args: Any, **kwargs: Any) -> None:
        self._quarantine.watch(request.request_id, hold=True)
        super()._free_blocks(request, *args, **kwargs)


def _first_ranks_time() -> float:
    """Gives ranks that each have a scheduler one time. All of them must call this in step."""
    now = torch.tensor(time.perf_counter(), dtype=torch.float64, device="cpu")
    for group in (get_tp_group(), get_pcp_group(), get_pp_group()):
        if group.world_size > 1:
            dist.broadcast(now, src=group.first_rank, group=group.cpu_group)
    return float(now)
