"""Puts the plugin's sampler and proposer in the place of those that the host has built."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.sample.output import SamplerOutput
from vllm.v1.worker.gpu.sample.sampler import Sampler

from ascend_spec.hosts.channel import StepOrders
from ascend_spec.hosts.mends.mla_replay_length import replay_mla_at_the_steps_length
from ascend_spec.hosts.patching import Mixin, adopt, override, write
from ascend_spec.hosts.plan import Plan
from ascend_spec.hosts.runner import BaseSpecRunner
from ascend_spec.hosts.v2.config import capture_each_length_for_any_batch
from ascend_spec.hosts.v2.proposer import SpecProposer
from ascend_spec.hosts.v2.sampler import OutputWithFaults, SpecRejectionSampler
from ascend_spec.ops.interface import Fault
from ascend_spec.step.faults import faults_of_nan_rows, nan_rows


class SpecRunner(BaseSpecRunner):
    HOST = "vllm_ascend.worker.v2.model_runner:NPUModelRunner"
    _TOKEN_DTYPE, _MASKS_GRAMMARS = torch.int64, False
    _proposer: SpecProposer | None = None
    _spec_sampler: SpecRejectionSampler | None = None

    def attach(self, plan: Plan) -> None:
        super().attach(plan)
        if plan.auto_length:
            capture_each_length_for_any_batch()
        speculative = self.speculative_config
        has_schedule = speculative and speculative.num_speculative_tokens_per_batch_size
        if has_schedule and not speculative.enable_adaptive_verification:
            replay_mla_at_the_steps_length()

    def extended_parts(self) -> list[object]:
        proposer = self._proposer
        return [self, proposer, proposer and proposer.draft_kv, self.rejection_sampler]

    @override
    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        if self.sampler is None:
            return
        # A model or a device can bring a sampler, which is known only now.
        if self._plan.serves_sampling and type(self.sampler) is not Sampler:
            self._plan = self._plan.keeping_host_sampler("sampling for this model or device")
        self._plan = plan = replace(self._plan, sharded=self.batch_sharder is not None)
        grammar: _NanBeforeGrammar = self.structured_outputs_worker
        adopt(grammar, _NanBeforeGrammar)
        if plan.sampled_drafts and not plan.by_choice:
            self._drop_host_draft_logits(self.speculator)
        if plan.extends_drafter:
            self._proposer = SpecProposer(self.speculator, self._nan_drafts)
        if plan.serves_sampling:
            settings = (plan.rule, self.num_speculative_steps, self._seed_source)
            sampler = SpecRejectionSampler(
                self.sampler, self._start_verifier(), *settings, grammar.take_nan_rows, plan.sharded
            )
            write(self, rejection_sampler=sampler)
            self._spec_sampler = sampler
        else:
            for kept in filter(None, (self.sampler, self.rejection_sampler)):
                adopt(kept, _GuardedSampler)
                kept.look_for_nan_with(grammar)
        if plan.sharded:  # The host then gathers the counts of NaN, which carry the faults.
            write(self.sampler, compute_nans=True)
        self._announce(self.speculator)

    def _follow(self, orders: StepOrders) -> None:
        super()._follow(orders)
        if self._spec_sampler is not None:
            self._spec_sampler.follow(orders)

    @override
    def sample(self, hidden_states: Tensor, input_batch: InputBatch, *args: Any, **kw: Any) -> Any:
        output: SamplerOutput
        output, *counts = super().sample(hidden_states, input_batch, *args, **kw)
        if self._spec_sampler is not None and self._plan.sharded:
            output = self._spec_sampler.with_all_shares(output, input_batch)
        if (faults := _faults_in(output, input_batch)) is not None:
            self._queue_report(faults)
            counting = envs.VLLM_COMPUTE_NANS_IN_LOGITS
            write(output, num_nans=(faults == Fault.NAN).int() if counting else None)
        return output, *counts

    @override
    def sample_tokens(self, *args: Any, **kwargs: Any) -> Any:
        self._report = None  # A dummy run leaves one.
        return self._with_report(super().sample_tokens(*args, **kwargs))

    def _drop_host_draft_logits(self, speculator: Any) -> None:
        """The plugin's cache takes their place, and their memory."""
        freed = speculator.draft_logits.values.nbytes
        write(self, model_memory_usage=self.model_memory_usage - freed)
        write(speculator, draft_logits=None, use_draft_logits=False)
        if self.batch_sharder is not None:
            write(self.batch_sharder, draft_logits=None)


def _faults_in(output: Any, batch: InputBatch) -> Tensor | None:
    if isinstance(output, OutputWithFaults):
        return output.faults
    if (counts := output.num_nans) is None:
        return None
    if len(counts) == batch.num_reqs:  # One row each, or summed by the batch sharder.
        return (counts > 0).int() * Fault.NAN
    return faults_of_nan_rows(counts > 0, batch.cu_num_logits)


class _NanBeforeGrammar(Mixin):
    """A grammar's mask overwrites NaN."""

    HOST = "vllm.v1.worker.gpu.structured_outputs:StructuredOutputsWorker"
    _nan_rows: Tensor | None = None

    @override
    def apply_grammar_bitmask(self, logits: Tensor, *args: Any, **kwargs: Any) -> None:
        self._nan_rows = nan_rows(logits)
        super().apply_grammar_bitmask(logits, *args, **kwargs)

    def take_nan_rows(self) -> Tensor | None:
        """None if this step had no mask."""
        found, self._nan_rows = self._nan_rows, None
        return found


class _GuardedSampler(Mixin):
    """For the host's samplers, where they are kept: each row with NaN counts one."""

    HOST = "vllm.v1.worker.gpu.sample.sampler:Sampler"

    def look_for_nan_with(self, grammar: _NanBeforeGrammar) -> None:
        self._grammar = grammar

    @override
    def __call__(self, logits: Tensor, *args: Any, **kwargs: Any) -> SamplerOutput:
        has_nan = self._grammar.take_nan_rows()
        has_nan = nan_rows(logits) if has_nan is None else has_nan
        output: SamplerOutput = super().__call__(logits, *args, **kwargs)
        write(output, num_nans=has_nan.int())
        return output
