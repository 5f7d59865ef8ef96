"""Hands each step's requests to the plugin's sampler and proposer."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.distributed import get_pp_group
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.outputs import SamplerOutput
from vllm.v1.spec_decode.metadata import SpecDecodeMetadata
from vllm_ascend.utils import should_skip_allreduce_across_dp_group
from vllm_ascend.worker.model_runner_v1 import ExecuteModelState, NPUModelRunner

from ascend_spec.hosts import traits
from ascend_spec.hosts.messages import step_config_of
from ascend_spec.hosts.patching import Mixin, inject_mixin, override, set_existing_attrs
from ascend_spec.hosts.planning.common import ranks_draft_in_step
from ascend_spec.hosts.planning.plan_v1 import refuse_a_captured_drafter
from ascend_spec.hosts.v1.batch import RequestTracker, grammar_mask
from ascend_spec.hosts.v1.length_graphs import LengthGraphs
from ascend_spec.hosts.v1.optional_graphs import OptionalGraphs, ReleasedForSleep
from ascend_spec.hosts.v1.proposer import SpecProposer
from ascend_spec.hosts.v1.rank_draws import SharedDraw
from ascend_spec.hosts.v1.rank_lengths import SharedLength
from ascend_spec.hosts.v1.recurrent_states import delta_groups
from ascend_spec.hosts.v1.sampler import SpecRejectionSampler, layout_in
from ascend_spec.hosts.v1.sharding import ShardedSampling
from ascend_spec.hosts.worker.state import SpecState
from ascend_spec.policy.draft_mode import DraftMode
from ascend_spec.sampling.batch import upload
from ascend_spec.step.faults import faults_of_nan_rows, nan_rows


class SpecRunner(Mixin):
    HOST = NPUModelRunner
    TOKEN_DTYPE, MASKS_GRAMMARS = torch.int32, True

    def attach(self, state: SpecState, worker: Any) -> None:
        """Builds the parts. It stands for `__init__`, as the host has built this runner."""
        self._spec, plan = state, state.plan
        self._tracker = RequestTracker(self.vllm_config, plan.effective_rule, self.device)
        self._spec_sampler: SpecRejectionSampler | None = None
        self._sharding: ShardedSampling | None = None
        if plan.serves_sampling and traits.DRAWS_NOISE_AHEAD.holds():
            set_existing_attrs(self.ascend_config, enable_async_exponential=False)
        proposer = None
        if self.drafter is not None and plan.extends_drafter:
            proposer = inject_mixin(self.drafter, SpecProposer)
            proposer.attach(state)
            if ranks_draft_in_step(self.vllm_config):
                SharedDraw(self, state, proposer).attach()
        by_length = self._follow_the_schedule(proposer, worker) if plan.lengths else None
        graphs = OptionalGraphs(self, state, proposer, by_length)
        graphs.attach()
        ReleasedForSleep(worker.sleep_wakeup_manager.acl_graph, graphs.release).attach()

    def _follow_the_schedule(self, proposer: SpecProposer | None, worker: Any) -> LengthGraphs:
        """Makes each step verify its own length, and draft no more than that where it can."""
        state, config = self._spec, self.vllm_config
        drafts_all = config.speculative_config.parallel_drafting
        if state.plan.ranks_share_a_length and should_skip_allreduce_across_dp_group(config):
            # Ranks that do not meet cannot vote, so each drafts the most and verifies its own.
            refuse_a_captured_drafter(config, "a decode node whose ranks skip their all-reduce")
            state.revise(replace(state.plan, ranks_share_a_length=False))
            drafts_all = True
        if proposer is not None and drafts_all:
            proposer.draft_all()
        graphs = LengthGraphs(self, state.plan, proposer)
        graphs.attach()
        if state.plan.ranks_share_a_length:
            SharedLength(self, state, graphs, worker).attach()
        return graphs

    def patch_targets(self) -> list[object]:
        """Returns the host's objects that patches may wrap in this engine."""
        plan = self._spec.plan
        is_left_alone = isinstance(self.drafter, SpecProposer.HOST) and not plan.extends_drafter
        # The host's sampler and its poolers read what a patch of the input batch leaves out.
        is_batch_ours = plan.serves_sampling and not self.is_pooling_model
        drafter, batch = not is_left_alone and self.drafter, is_batch_ours and self.input_batch
        builders = [builder for group in delta_groups(self) for builder in group.metadata_builders]
        return [self, drafter, batch, *builders]

    @override
    def load_model(self) -> None:
        super().load_model()
        state, plan, is_last_stage = self._spec, self._spec.plan, get_pp_group().is_last_rank
        if plan.draft_mode is DraftMode.SAMPLED and is_last_stage:
            # The host sizes the KV cache from this figure and from its profiling run.
            used = self.model_memory_usage + state.sample_drafts()
            set_existing_attrs(self, model_memory_usage=used)
        if plan.serves_sampling:
            self._spec_sampler = SpecRejectionSampler(
                self.sampler, verifier=state.verifier, logprobs_mode=self.model_config.logprobs_mode
            )
            if self.drafter is not None:  # Without one the host has no rejection sampler.
                set_existing_attrs(self, rejection_sampler=self._spec_sampler)
        if plan.sharded and is_last_stage and not self.is_pooling_model:
            self._sharding = ShardedSampling(self)
            self._sharding.attach()

    @override
    def execute_model(self, scheduler_output: SchedulerOutput, *args: Any, **kwargs: Any) -> Any:
        self._spec.begin_step(step_config_of(scheduler_output))
        output = super().execute_model(scheduler_output, *args, **kwargs)
        if scheduler_output.total_num_scheduled_tokens:
            return output
        return self._spec.reporter.send_with_empty_step(output)

    @override
    def _update_states(self, scheduler_output: SchedulerOutput) -> Any:
        if self._spec.step_config.blocks_to_wipe:  # A connector has now saved what it needs.
            self._spec.wipe_blocks(self, self.kv_cache_config.num_blocks)
        self._tracker.forget_changed(scheduler_output)
        if (draft_sampler := self._spec.draft_sampler) is not None:
            draft_sampler.release(scheduler_output.finished_req_ids)
            draft_sampler.release(scheduler_output.preempted_req_ids or ())
        return super()._update_states(scheduler_output)

    @override
    def sample_tokens(self, grammar_output: GrammarOutput | None) -> Any:
        pending: ExecuteModelState | None = self.execute_model_state
        if pending is not None:
            self._step: SchedulerOutput = pending.scheduler_output
            if self._spec_sampler is None:  # A grammar's mask, and the host's sampler, hide NaN.
                self._nan_rows = nan_rows(pending.logits)
            else:
                self._grammar, grammar_output = grammar_output, None
        del pending  # The host frees the logits as early as it can.
        return self._spec.reporter.send_with(super().sample_tokens(grammar_output))

    @override
    def _sample(
        self, logits: Tensor, spec_decode_metadata: SpecDecodeMetadata | None
    ) -> SamplerOutput:
        metadata, batch = spec_decode_metadata, self.input_batch
        layout = layout_in(metadata, batch.num_reqs, self.device)
        if self._spec_sampler is None:
            self._spec.reporter.queue(faults_of_nan_rows(self._nan_rows, layout.bounds))
            return super()._sample(logits, metadata)

        batch.update_async_output_token_ids()
        requests, step = self._tracker.current(batch, self.requests), self._step
        # Under asynchronous scheduling only the device knows how many tokens were computed.
        scheduled = np.array([step.num_scheduled_tokens[name] for name in requests.ids])
        computed = self.num_computed_tokens[: batch.num_reqs]
        positions = computed + upload(scheduled - layout.counts + 1, self.device)
        grammar = self._grammar and grammar_mask(self._grammar, step, batch.req_id_to_index, layout)
        output, faults = self._spec_sampler.step(
            metadata,
            logits,
            batch.sampling_metadata,
            requests,
            positions,
            self._sharding.shard if self._sharding else None,
            grammar=grammar,
            given_tokens=self._spec.step_config.given_tokens_by_index(requests.ids),
        )
        self._spec.reporter.queue(faults)
        self._spec.note_sampled(requests.ids, output.sampled_token_ids)
        return output
