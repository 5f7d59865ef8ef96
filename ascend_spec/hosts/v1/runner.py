"""Hands each step's requests to the plugin's sampler and proposer."""

from pkgutil import resolve_name
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.distributed import get_pp_group, get_tp_group
from vllm.sampling_params import SamplingParams
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.outputs import SamplerOutput
from vllm.v1.spec_decode.metadata import SpecDecodeMetadata
from vllm.v1.worker.gpu_input_batch import CachedRequestState
from vllm_ascend.worker.model_runner_v1 import ExecuteModelState

from ascend_spec.batch import upload
from ascend_spec.hosts import traits
from ascend_spec.hosts.mends.cache_reset_runner import ResumesAfresh
from ascend_spec.hosts.mends.drafts_at_the_limit import DraftsAtTheLimit
from ascend_spec.hosts.mends.ngram_at_the_limit import NgramAtTheLimit
from ascend_spec.hosts.mends.padded_prompts import NoPaddedPrompts
from ascend_spec.hosts.patching import adopt, override, wrap, write
from ascend_spec.hosts.plan import Plan
from ascend_spec.hosts.requests import describe
from ascend_spec.hosts.v1.drafter_sp import SlicingProposer
from ascend_spec.hosts.v1.grammar import grammar_mask
from ascend_spec.hosts.v1.proposer import SpecProposer
from ascend_spec.hosts.v1.rank_lengths import SharesItsLength
from ascend_spec.hosts.v1.sampler import SpecRejectionSampler, layout_in
from ascend_spec.hosts.v1.sharding import ShardedLogits
from ascend_spec.step.faults import faults_of_nan_rows, nan_rows
from ascend_spec.step.requests import Request, RequestBatch
from ascend_spec.step.sharding import Shard
from ascend_spec.step.thinking import ThinkingBudget

_HONOURS_BUDGETS = traits.HONOURS_THINKING_BUDGETS.holds()


class SpecRunner(SharesItsLength, DraftsAtTheLimit, ResumesAfresh):
    HOST = "vllm_ascend.worker.model_runner_v1:NPUModelRunner"
    _TOKEN_DTYPE, _MASKS_GRAMMARS = torch.int32, True

    def attach(self, plan: Plan) -> None:
        super().attach(plan)
        self._described: dict[str, Request] = {}
        self._metadata_of_requests = None
        self._spec_sampler: SpecRejectionSampler | None = None
        self._sharded_logits: ShardedLogits | None = None
        self._shard: Shard | None = None
        if plan.serves_sampling and traits.DRAWS_NOISE_AHEAD.holds():
            write(self.ascend_config, enable_async_exponential=False)
        self._proposer: SpecProposer | None = None
        if self.drafter is not None and plan.extends_drafter:
            adopt(self.drafter, SlicingProposer)
            self._proposer = self.drafter
            self._proposer.attach(plan, self._nan_drafts)
        if isinstance(self.drafter, resolve_name(NgramAtTheLimit.HOST)):
            wrap(self.drafter, NgramAtTheLimit())

    def extended_parts(self) -> list[object]:
        return [self, self._proposer, self._spec_sampler]

    @override
    def load_model(self) -> None:
        sp = ["SP on" if self._plan.drafter_sp else "SP off"]
        self._announce(
            self.drafter, *sp if traits.LEAVES_DRAFTER_SP_TO_THE_PROPOSER.holds() else ()
        )
        super().load_model()
        if self._plan.serves_sampling:
            verifier, mode = self._start_verifier(), self.model_config.logprobs_mode
            sampler = SpecRejectionSampler(self.sampler, verifier=verifier, logprobs_mode=mode)
            self._spec_sampler = sampler
            if self.drafter is not None:  # Without one the host has no rejection sampler.
                write(self, rejection_sampler=sampler)
        if self._plan.sharded and get_pp_group().is_last_rank and not self.is_pooling_model:
            self._sharded_logits = ShardedLogits(self.get_model())

    @override
    def initialize_kv_cache(self, *args: Any, **kwargs: Any) -> None:
        super().initialize_kv_cache(*args, **kwargs)  # It may replace the input batch.
        if self._plan.serves_sampling and not self.is_pooling_model:
            wrap(self.input_batch, NoPaddedPrompts())

    @override
    def _update_states(self, scheduler_output: SchedulerOutput) -> Any:
        # Any of these may come back with another output, or with further input.
        for request_id in (
            *scheduler_output.finished_req_ids,
            *scheduler_output.scheduled_cached_reqs.resumed_req_ids,
            *(request.req_id for request in scheduler_output.scheduled_new_reqs),
        ):
            self._described.pop(request_id, None)
        if self._draft_sampler is not None:
            self._draft_sampler.release(scheduler_output.finished_req_ids)
            self._draft_sampler.release(scheduler_output.preempted_req_ids or ())
        return super()._update_states(scheduler_output)

    @override
    def _prepare_inputs(self, *args: Any, **kwargs: Any) -> Any:
        prepared = super()._prepare_inputs(*args, **kwargs)
        if self._sharded_logits is not None:
            layout = layout_in(prepared[1], self.input_batch.num_reqs, self.device)
            self._shard = Shard(layout, get_tp_group().device_group, self.device)
            self._sharded_logits.exchange_for(self._shard)
        return prepared

    @override
    def sample_tokens(self, grammar_output: GrammarOutput | None) -> Any:
        if self._sharded_logits is not None:  # Prompt logprobs and the drafter need every row.
            self._sharded_logits.exchange_for(None)
        state: ExecuteModelState | None = self.execute_model_state
        if state is not None:
            self._step: SchedulerOutput = state.scheduler_output
            if self._spec_sampler is None:  # A grammar's mask, and the host's sampler, hide NaN.
                self._nan_rows = nan_rows(state.logits)
            else:
                self._grammar, grammar_output = grammar_output, None
        del state  # The host frees the logits as early as it can.
        output = super().sample_tokens(grammar_output)
        self._end_step()
        return self._with_report(output)

    @override
    def _sample(
        self, logits: Tensor, spec_decode_metadata: SpecDecodeMetadata | None
    ) -> SamplerOutput:
        metadata, batch = spec_decode_metadata, self.input_batch
        layout = layout_in(metadata, batch.num_reqs, self.device)
        if self._spec_sampler is None:
            self._queue_report(faults_of_nan_rows(self._nan_rows, layout.bounds), self._agreed_len)
            return super()._sample(logits, metadata)

        batch.update_async_output_token_ids()
        requests, step, grammar = self._current_requests(), self._step, self._grammar
        # Under asynchronous scheduling only the device knows how many tokens were computed.
        scheduled = np.array([step.num_scheduled_tokens[name] for name in requests.ids])
        computed = self.num_computed_tokens[: batch.num_reqs]
        positions = computed + upload(scheduled - layout.counts + 1, self.device)
        output, faults = self._spec_sampler.step(
            metadata,
            logits,
            batch.sampling_metadata,
            requests,
            positions,
            self._shard,
            grammar=grammar and grammar_mask(grammar, step, batch.req_id_to_index, layout),
            given_tokens=self._orders.given_tokens_by_index(requests.ids),
        )
        self._queue_report(faults, self._agreed_len)
        return output

    def _current_requests(self) -> RequestBatch:
        """Rebuilt when the host rebuilds its metadata, which is whenever the batch changes."""
        batch = self.input_batch
        if batch.sampling_metadata is not self._metadata_of_requests:
            self._metadata_of_requests = batch.sampling_metadata
            self._requests = RequestBatch(
                [self._describe(self.requests[request_id]) for request_id in batch.req_ids],
                self._plan.rule,
                batch.vocab_size,
                self.device,
                max_unconfirmed_tokens=2 * (self.num_spec_tokens + 1),
            )
            # Nothing draws from the generators, so the host must not rewind them.
            batch.generators.clear()
        return self._requests

    def _describe(self, state: CachedRequestState) -> Request:
        known = self._described.get(state.req_id)
        # The host replaces the list when a request comes back to the batch.
        if known is None or known.output_token_ids is not state.output_token_ids:
            known = self._described[state.req_id] = describe(
                state.req_id,
                state.sampling_params,
                self._seed_source.seed_for(state.sampling_params),
                num_prompt_tokens=state.num_prompt_tokens,
                prompt_token_ids=state.prompt_token_ids or (),
                output_token_ids=state.output_token_ids,
                thinking=self._thinking_budget(state.sampling_params),
            )
        return known

    def _thinking_budget(self, params: SamplingParams) -> ThinkingBudget | None:
        """It reads each step's output, which only a host with budgets copies back in time."""
        most, marks = params.thinking_token_budget, self.vllm_config.reasoning_config
        if most is None or marks is None or not _HONOURS_BUDGETS:
            return None
        start, end = marks.reasoning_start_token_ids, marks.reasoning_end_token_ids
        return ThinkingBudget(most, start, end) if start and end and most >= 0 else None
