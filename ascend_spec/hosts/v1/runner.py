"""Hands each step's requests to the plugin's sampler and proposer."""

from typing import Any

import numpy as np
from torch import Tensor
from vllm.distributed import get_pp_group, get_tp_group
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.outputs import SamplerOutput
from vllm.v1.spec_decode.metadata import SpecDecodeMetadata

from ascend_spec.hosts.draft_sampler import DraftSampler
from ascend_spec.hosts.faults import faults_of_nan_rows, nan_rows
from ascend_spec.hosts.hooks import adopt
from ascend_spec.hosts.kv_wipe import WipingRunner
from ascend_spec.hosts.plan import Plan
from ascend_spec.hosts.requests import Request, RequestBatch, SeedSource, upload
from ascend_spec.hosts.v1.outputs import with_faults
from ascend_spec.hosts.v1.plan import drafter_uses_sp, extends_drafter
from ascend_spec.hosts.v1.proposer import SpecProposer
from ascend_spec.hosts.v1.sampler import SpecRejectionSampler, Step


class SpecRunner(WipingRunner):
    def attach(self, plan: Plan) -> None:
        """Takes the place of `__init__`: the host has built this runner and its drafter."""
        self._plan = plan
        self._backend = plan.start_backend(self.vllm_config, self.device)
        self._seed_source = SeedSource(self.vllm_config)
        self._seeds: dict[str, int] = {}
        self._metadata_of_requests = None
        self._draft_sampler: DraftSampler | None = None
        if plan.own_sampler:
            self.ascend_config.enable_async_exponential = False
            self.rejection_sampler = SpecRejectionSampler(
                self.sampler, self._backend, self.model_config.logprobs_mode
            )
        if self.drafter is not None and extends_drafter(self.speculative_config):
            adopt(self.drafter, SpecProposer)
            self.drafter.attach(use_sp=drafter_uses_sp(self.vllm_config))

    def load_model(self) -> None:
        if get_pp_group().is_last_rank and get_tp_group().is_first_rank:
            self._announce()
        super().load_model()
        if self._plan.sampled_drafts and self.drafter is not None:
            self._draft_sampler = DraftSampler(self.vllm_config, self._plan, self._backend)
            self.drafter.draft_sampler = self._draft_sampler
            # The host sizes the KV cache from this figure and from its profiling run.
            self.model_memory_usage += self._draft_sampler.cache_bytes

    def _update_states(self, scheduler_output: SchedulerOutput) -> Any:
        for request_id in scheduler_output.finished_req_ids:
            self._seeds.pop(request_id, None)
        if self._draft_sampler is not None:
            self._draft_sampler.release(scheduler_output.finished_req_ids)
            self._draft_sampler.release(scheduler_output.preempted_req_ids or ())
        return super()._update_states(scheduler_output)

    def sample_tokens(self, grammar_output: GrammarOutput | None) -> Any:
        state = self.execute_model_state
        if state is None:
            return super().sample_tokens(grammar_output)
        self._scheduled_tokens = state.scheduler_output.num_scheduled_tokens
        # A grammar's mask overwrites NaN, and the host's sampler hides it.
        look_first = grammar_output is not None or not self._plan.own_sampler
        self._nan_rows = nan_rows(state.logits) if look_first else None
        del state
        output = super().sample_tokens(grammar_output)
        return with_faults(output, self._faults)

    def _sample(self, logits: Tensor, metadata: SpecDecodeMetadata | None) -> SamplerOutput:
        size = self.input_batch.num_reqs
        num_drafts = np.array(metadata.num_draft_tokens if metadata else [0] * size)
        if not self._plan.own_sampler:
            assert self._nan_rows is not None
            bounds = upload([0, *np.cumsum(num_drafts + 1)], self.device)
            self._faults = self._send(faults_of_nan_rows(self._nan_rows, bounds))
            return super()._sample(logits, metadata)

        self.input_batch.update_async_output_token_ids()
        requests = self._current_requests()
        # Under asynchronous scheduling only the device knows how many tokens were computed.
        scheduled = np.array([self._scheduled_tokens[name] for name in requests.ids])
        positions = self.num_computed_tokens[:size] + upload(scheduled - num_drafts, self.device)
        q = self._draft_sampler.distributions(requests) if self._draft_sampler else None
        step = Step(requests, positions, q, self._nan_rows)
        output = self.rejection_sampler(
            metadata, None, logits, self.input_batch.sampling_metadata, step
        )
        self._faults = self._send(output.fault)
        if self._draft_sampler is not None:
            self._draft_sampler.prepare(requests, positions + output.num_accepted + 1)
        return output

    def _send(self, faults: Tensor) -> Tensor:
        if isinstance(self.drafter, SpecProposer):
            self.drafter.nan_drafts.add_to(faults)
        return faults.to("cpu", non_blocking=True)

    def _current_requests(self) -> RequestBatch:
        """Rebuilt when the host rebuilds its metadata, which is whenever the batch changes."""
        batch = self.input_batch
        if batch.sampling_metadata is not self._metadata_of_requests:
            self._metadata_of_requests = batch.sampling_metadata
            self._requests = RequestBatch(
                [self._describe(request_id) for request_id in batch.req_ids],
                self._plan.method,
                batch.vocab_size,
                self.device,
                max_unconfirmed_tokens=2 * (self.num_spec_tokens + 1),
            )
            # Nothing draws from the generators, so the host must not rewind them.
            batch.generators.clear()
        return self._requests

    def _describe(self, request_id: str) -> Request:
        state = self.requests[request_id]
        params = state.sampling_params
        if request_id not in self._seeds:
            self._seeds[request_id] = self._seed_source.seed_for(params)
        seed = self._seeds[request_id]
        return Request(request_id, params, seed, state.num_prompt_tokens, state.output_token_ids)

    def _announce(self) -> None:
        plan, traits = self._plan, []
        if self.drafter is not None:
            traits = [self.speculative_config.method]
        if isinstance(self.drafter, SpecProposer):
            traits.append("sampled drafts" if plan.sampled_drafts else "argmax drafts")
            traits.append("SP on" if self.drafter.use_sp else "SP off")
        plan.announce(self.drafter, traits, getattr(self, "rejection_sampler", None), self._backend)
