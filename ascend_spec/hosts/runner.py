"""What both runners share: starting the step's parts, and the channel to the scheduler."""

import secrets
from typing import Any

import torch
from torch import Tensor
from vllm.distributed import get_pp_group, get_tp_group

from ascend_spec.backends import choose_backend
from ascend_spec.hosts.channel import PendingReport
from ascend_spec.hosts.device import device_has_nan, first_among_ranks
from ascend_spec.hosts.kv_wipe import WipingRunner
from ascend_spec.hosts.log import logger
from ascend_spec.hosts.patching import write
from ascend_spec.hosts.plan import Plan
from ascend_spec.hosts.releases import installed
from ascend_spec.hosts.requests import SeedSource
from ascend_spec.ops.interface import Backend
from ascend_spec.ops.torch_backend import TorchBackend
from ascend_spec.options import KEY
from ascend_spec.step.drafts import DraftSampler
from ascend_spec.step.faults import NanDrafts
from ascend_spec.step.verifier import Verifier
from ascend_spec.trials import Reach


class BaseSpecRunner(WipingRunner):
    _TOKEN_DTYPE: torch.dtype  # That in which the host takes a step's tokens.
    _MASKS_GRAMMARS: bool  # If not, the host does.

    def attach(self, plan: Plan) -> None:
        """Takes the place of `__init__`: the host has built this runner, and loaded nothing."""
        has_nan, model = device_has_nan(), self.model_config
        if not has_nan:
            plan = plan.warning("the NaN guard is off, because this device does not produce NaN.")
        self._backend: Backend = TorchBackend()
        if plan.serves_sampling:
            choice = choose_backend(
                plan.backend,
                model.get_vocab_size(),
                model.head_dtype,
                self.device,
                has_nan=has_nan,
                reach=Reach(
                    method=plan.rule,
                    sampled_drafts=plan.sampled_drafts,
                    draft_dtype=model.dtype,
                    grammar_masks=self._MASKS_GRAMMARS,
                    token_dtype=self._TOKEN_DTYPE,
                ),
                log=_log_once_a_replica,
                on_any_rank=first_among_ranks,
            )
            self._backend = choice.backend
            plan = plan.warning(choice.warning) if choice.warning else plan
        self._plan = plan
        # Not from --seed: replicas share their command, and would repeat each other's replies.
        self._seed_source = SeedSource(first_among_ranks(secrets.randbits(128)) or 0)
        self._nan_drafts = NanDrafts(self.max_num_reqs, self.device)
        self._draft_sampler: DraftSampler | None = None
        self._report: PendingReport | None = None

    def _start_verifier(self) -> Verifier:
        """Call it once the model is loaded."""
        if self._plan.sampled_drafts and get_pp_group().is_last_rank:
            model, depth = self.model_config, self.vllm_config.num_speculative_tokens
            shape = (self.max_num_reqs, depth, model.get_vocab_size())
            self._draft_sampler = DraftSampler(
                self._backend, self._plan.rule, shape, model.dtype, self.device
            )
            if cache := self._draft_sampler.cache:
                # The host sizes the KV cache from this figure and from its profiling run.
                write(self, model_memory_usage=self.model_memory_usage + cache.logits.nbytes)
                size = f"{cache.logits.nbytes / 2**20:.1f} MiB"
                layout = f"{' x '.join(map(str, cache.logits.shape))}, {model.dtype}"
                logger.info("%s: the draft-logit cache takes %s (%s).", KEY, size, layout)
        return Verifier(self._backend, self._draft_sampler, self._TOKEN_DTYPE)

    def _queue_report(self, faults: Tensor) -> None:
        nan_drafts = self._nan_drafts.take(len(faults)) if self._plan.extends_drafter else None
        self._report = PendingReport(faults, nan_drafts)

    def _with_report(self, output: Any) -> Any:
        report, self._report = self._report, None
        return output if report is None or output is None else report.send_with(output)

    def _announce(self, drafter: object, *further_traits: str) -> None:
        if not _speaks_for_the_replica():
            return
        plan, proposer = self._plan, "none"
        if drafter is not None:
            name, traits = type(drafter).__name__, [self.speculative_config.method]
            if plan.extends_drafter:
                name = f"Spec{name.removeprefix('Spec')}"
                if plan.serves_sampling:
                    traits.append("sampled drafts" if plan.sampled_drafts else "argmax drafts")
                traits += further_traits
            proposer = f"{name} ({', '.join(traits)})"
        for warning in plan.warnings:
            logger.warning("%s: %s", KEY, warning)
        sharded = ", sharded" if plan.sharded else ""
        logger.info(
            "%s %s on vllm-ascend %s: proposer=%s, sampler=%s, backend=%s",
            KEY,
            installed("ascend-spec"),
            installed("vllm-ascend"),
            proposer,
            f"SpecRejectionSampler ({plan.method}{sharded})"
            if plan.serves_sampling
            else "the host's",
            self._backend.name if plan.serves_sampling else "the host's",
        )


def _speaks_for_the_replica() -> bool:
    return bool(get_pp_group().is_last_rank and get_tp_group().is_first_rank)


def _log_once_a_replica(message: str) -> None:
    if _speaks_for_the_replica():
        logger.info("%s: %s", KEY, message)
