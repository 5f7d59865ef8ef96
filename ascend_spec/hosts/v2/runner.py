"""Puts the plugin's sampler and speculator in the place of those that the host has built."""

from dataclasses import replace
from typing import Any

from vllm import envs
from vllm.distributed import get_tp_group
from vllm.v1.worker.gpu.sample.sampler import Sampler

from ascend_spec.hosts.draft_sampler import DraftSampler
from ascend_spec.hosts.faults import NanDrafts
from ascend_spec.hosts.hooks import adopt
from ascend_spec.hosts.kv_wipe import WipingRunner
from ascend_spec.hosts.plan import Plan, yield_to_host
from ascend_spec.hosts.requests import SeedSource
from ascend_spec.hosts.v2.nan_guard import GuardedSampler, NanBeforeGrammar
from ascend_spec.hosts.v2.plan import extends_drafter
from ascend_spec.hosts.v2.sampler import SpecRejectionSampler
from ascend_spec.hosts.v2.speculator import SpecSpeculator


class SpecRunner(WipingRunner):
    rejection_sampler: Any

    def attach(self, plan: Plan) -> None:
        """Takes the place of `__init__`: the host has built this runner and its speculator."""
        self._plan = plan
        self._backend = plan.start_backend(self.vllm_config, self.device)
        if self.speculator is not None and extends_drafter(self.speculative_config):
            adopt(self.speculator, SpecSpeculator)
            self.speculator.nan_drafts = NanDrafts(self.max_num_reqs, self.device)
            # Otherwise the host would allocate a cache of draft logits beside ours.
            self.speculator.use_draft_logits &= not plan.sampled_drafts

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        if self.sampler is None:
            return
        plan = self._plan
        if plan.own_sampler and type(self.sampler) is not Sampler:
            reason = yield_to_host(self.vllm_config, "sampling for this model or device")
            plan = replace(plan, own_sampler=False, warnings=(*plan.warnings, reason))
        adopt(self.structured_outputs_worker, NanBeforeGrammar)
        if plan.own_sampler:
            self._use_own_sampler()
        else:
            for sampler in filter(None, (self.sampler, self.rejection_sampler)):
                adopt(sampler, GuardedSampler)
                sampler.grammar = self.structured_outputs_worker
            self.sampler.compute_nans = True  # Batch-sharded sampling then gathers the faults.
        if get_tp_group().is_first_rank:
            drafter, traits = self.speculator, []
            if drafter is not None:
                traits = [self.speculative_config.method]
            if isinstance(drafter, SpecSpeculator) and plan.own_sampler:
                traits.append("sampled drafts" if plan.sampled_drafts else "argmax drafts")
            plan.announce(drafter, traits, self.rejection_sampler, self._backend)

    def sample(self, *args: Any, **kwargs: Any) -> Any:
        output, *counts = super().sample(*args, **kwargs)
        # With that variable the host would take a count of NaN drafts for NaN in the target.
        if isinstance(self.speculator, SpecSpeculator) and not envs.VLLM_RAISE_ON_LOGIT_NANS:
            self.speculator.nan_drafts.add_to(output.num_nans)
        return output, *counts

    def _use_own_sampler(self) -> None:
        drafts = None
        if self._plan.sampled_drafts:
            drafts = DraftSampler(self.vllm_config, self._plan, self._backend)
            self.speculator.draft_sampler = drafts
            # The host sizes the KV cache from this figure and from its profiling run.
            self.model_memory_usage += drafts.cache_bytes
        self.rejection_sampler = SpecRejectionSampler(
            self.sampler,
            self._backend,
            self._plan.method,
            self.num_speculative_steps,
            SeedSource(self.vllm_config),
            drafts,
            self.structured_outputs_worker,
        )
