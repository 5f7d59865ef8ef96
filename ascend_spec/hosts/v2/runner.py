"""Puts the plugin's sampler and proposer in the place of those that the host has built."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.sample.output import SamplerOutput
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator
from vllm_ascend.worker.v2.model_runner import NPUModelRunner

from ascend_spec.hosts.messages import step_config_of
from ascend_spec.hosts.patching import Mixin, inject_mixin, override, set_existing_attrs
from ascend_spec.hosts.planning.common import ranks_draft_in_step
from ascend_spec.hosts.planning.schedule_v2 import capture_each_length_for_any_batch
from ascend_spec.hosts.v2.nan_guard import (
    GuardedSampler,
    NanBeforeGrammar,
    NanWithoutDrafts,
    faults_in,
)
from ascend_spec.hosts.v2.proposer import SpecProposer, proposer_for
from ascend_spec.hosts.v2.rank_draws import SharedDraw
from ascend_spec.hosts.v2.rank_lengths import SharedLength
from ascend_spec.hosts.v2.sampler import SpecRejectionSampler
from ascend_spec.hosts.worker.state import SpecState
from ascend_spec.ops.interface import Fault
from ascend_spec.policy.draft_mode import DraftMode


class SpecRunner(Mixin):
    HOST = NPUModelRunner
    TOKEN_DTYPE, MASKS_GRAMMARS = torch.int64, False

    def attach(self, state: SpecState, worker: Any) -> None:
        """Keeps the state. The host builds its sampler as it loads the model, and so do we."""
        self._spec = state
        self._spec_sampler: SpecRejectionSampler | None = None
        self._spec_proposer: SpecProposer | None = None
        if state.plan.lengths:
            capture_each_length_for_any_batch()

    def patch_targets(self) -> list[object]:
        """Returns the host's objects that patches may wrap in this engine."""
        return [self, self.speculator if self._spec.plan.extends_drafter else None]

    @override
    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        if self.sampler is not None:
            self._replace_sampler_and_proposer()
        if self._spec.plan.ranks_share_a_length:  # Last, so that the proposer sees the vote.
            SharedLength(self, self._spec).attach()

    def _replace_sampler_and_proposer(self) -> None:
        state = self._spec
        plan = replace(state.plan, sharded=self.batch_sharder is not None)
        # A model or a device can bring a sampler, which is known only now.
        if plan.serves_sampling and type(self.sampler) is not Sampler:
            plan = plan.keeping_host_sampler("sampling for this model or device")
        state.revise(plan)
        grammar = NanBeforeGrammar(self.structured_outputs_worker)
        grammar.attach()
        if plan.draft_mode is DraftMode.SAMPLED:
            self._replace_host_draft_logits(self.speculator)
        if plan.extends_drafter:
            if isinstance(self.speculator, NanWithoutDrafts.HOST):
                NanWithoutDrafts(self.speculator, state).attach()
            self._spec_proposer = proposer_for(self.speculator, state)
            self._spec_proposer.attach()
            if ranks_draft_in_step(self.vllm_config):
                SharedDraw(self, state).attach()
        if plan.serves_sampling:
            settings = (state.verifier, plan.effective_rule, self.num_speculative_steps)
            hooks = (grammar.take_nan_rows, plan.sharded, lambda: state.step_config)
            self._spec_sampler = SpecRejectionSampler(self.sampler, *settings, *hooks)
            if self.speculative_config and self.speculative_config.enable_adaptive_verification:
                set_existing_attrs(self._spec_sampler, enable_adaptive_verification=True)
            set_existing_attrs(self, rejection_sampler=self._spec_sampler)
        else:
            for kept in filter(None, (self.sampler, self.rejection_sampler)):
                inject_mixin(kept, GuardedSampler).look_for_nan_with(grammar)
        if plan.sharded:  # The host then gathers the counts of NaN, which carry the faults.
            set_existing_attrs(self.sampler, compute_nans=True)

    @override
    def execute_model(self, scheduler_output: SchedulerOutput, *args: Any, **kwargs: Any) -> Any:
        self._spec.begin_step(step_config_of(scheduler_output))
        output = super().execute_model(scheduler_output, *args, **kwargs)
        if scheduler_output.total_num_scheduled_tokens:
            return output
        return self._spec.reporter.send_with_empty_step(output)

    @override
    def finish_requests(self, scheduler_output: SchedulerOutput) -> None:
        if self._spec.step_config.blocks_to_wipe:  # A connector has now saved what it needs.
            self._spec.wipe_blocks(self, self.kv_cache_config.num_blocks)
        super().finish_requests(scheduler_output)

    @override
    def sample(self, hidden_states: Tensor, input_batch: InputBatch, *args: Any, **kw: Any) -> Any:
        output: SamplerOutput
        output, *counts = super().sample(hidden_states, input_batch, *args, **kw)
        if self._spec_sampler is not None and self._spec.plan.sharded:
            output = self._spec_sampler.with_all_shares(output, input_batch)
        if (faults := faults_in(output, input_batch)) is not None:
            self._spec.reporter.queue(faults)
            counting = envs.VLLM_COMPUTE_NANS_IN_LOGITS
            set_existing_attrs(output, num_nans=(faults == Fault.NAN).int() if counting else None)
        self._spec.note_sampled(input_batch.req_ids, output.sampled_token_ids)
        return output, *counts

    @override
    def sample_tokens(self, *args: Any, **kwargs: Any) -> Any:
        self._spec.reporter.send_with(None)  # Drops a report that a dummy run has left.
        return self._spec.reporter.send_with(super().sample_tokens(*args, **kwargs))

    def _replace_host_draft_logits(self, speculator: DraftModelSpeculator) -> None:
        """Frees the host's cache for ours. The host sizes the KV cache by the memory in use."""
        freed = speculator.draft_logits.values.nbytes
        set_existing_attrs(speculator, draft_logits=None, use_draft_logits=False)
        if self.batch_sharder is not None:
            set_existing_attrs(self.batch_sharder, draft_logits=None)
        used = self.model_memory_usage - freed + self._spec.sample_drafts()
        set_existing_attrs(self, model_memory_usage=used)
