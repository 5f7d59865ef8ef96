"""What both runners share: starting the step's parts, and the channel to the scheduler."""

import secrets
from typing import Any

import torch
from torch import Tensor
from vllm.distributed import get_pp_group, get_tp_group
from vllm.v1.core.sched.output import SchedulerOutput

from ascend_spec.backends import choose_backend
from ascend_spec.hosts.channel import PendingReport, StepOrders, StepReport, orders_in
from ascend_spec.hosts.device import device_has_nan, first_among_ranks, free_memory
from ascend_spec.hosts.kv_wipe import WipingRunner
from ascend_spec.hosts.log import logger
from ascend_spec.hosts.patching import override, write
from ascend_spec.hosts.plan import Plan
from ascend_spec.hosts.releases import installed
from ascend_spec.hosts.requests import SeedSource
from ascend_spec.ops.interface import Backend
from ascend_spec.ops.torch_backend import TorchBackend
from ascend_spec.options import KEY
from ascend_spec.step.drafts import DraftSampler
from ascend_spec.step.faults import NanDrafts
from ascend_spec.step.verifier import Verifier
from ascend_spec.warmup import WarmupSpec

_MOST_CACHE_BYTES = 128 << 20  # For drafts that nobody has asked to be sampled.


class BaseSpecRunner(WipingRunner):
    _TOKEN_DTYPE: torch.dtype  # That in which the host takes a step's tokens.
    _MASKS_GRAMMARS: bool  # If not, the host does.
    _proposer: Any = None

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
                warmup=WarmupSpec(
                    method=plan.rule,
                    sampled_drafts=plan.sampled_drafts,
                    by_choice=plan.by_choice,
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
        self._orders = StepOrders()

    def start_sampling_by_choice(self) -> None:
        """Once the KV cache exists, so that it is as large as on the stock host."""
        if not (self._plan.by_choice and get_pp_group().is_last_rank):
            return
        model, depth = self.model_config, self.vllm_config.num_speculative_tokens
        row = model.get_vocab_size() * model.dtype.itemsize
        # Most of what is free is for activations, and a draw has temporaries of its own.
        room = min(free_memory() // 4 - 4 * self.max_num_reqs * row, _MOST_CACHE_BYTES)
        # The cache has one slot more, for padding.
        if (slots := min(room // (depth * row) - 1, self.max_num_reqs)) > 0:
            self._start_draft_sampler(slots)
        elif _speaks_for_the_replica():
            logger.warning("%s: argmax drafts, because too little device memory is free.", KEY)

    def _start_verifier(self) -> Verifier:
        """Call it once the model is loaded."""
        plan = self._plan
        self._verifier = Verifier(self._backend, None, self._TOKEN_DTYPE, plan.by_choice)
        if plan.sampled_drafts and not plan.by_choice and get_pp_group().is_last_rank:
            # The host sizes the KV cache from this figure and from its profiling run.
            write(self, model_memory_usage=self.model_memory_usage + self._start_draft_sampler())
        return self._verifier

    def _start_draft_sampler(self, slots: int | None = None) -> int:
        """Returns the bytes of its cache."""
        model, depth = self.model_config, self.vllm_config.num_speculative_tokens
        shape = (self.max_num_reqs, depth, model.get_vocab_size())
        sampler = DraftSampler(
            self._backend, self._plan.rule, shape, model.dtype, self.device, slots
        )
        self._draft_sampler = sampler
        self._verifier.sample_drafts_with(sampler)
        self._proposer.sample_drafts_with(sampler)
        if (cache := sampler.cache) is None:
            return 0
        size = f"{cache.logits.nbytes / 2**20:.1f} MiB"
        layout = f"{' x '.join(map(str, cache.logits.shape))}, {model.dtype}"
        logger.info("%s: the draft-logit cache takes %s (%s).", KEY, size, layout)
        return cache.logits.nbytes

    @override
    def execute_model(self, scheduler_output: SchedulerOutput, *args: Any, **kwargs: Any) -> Any:
        self._follow(orders_in(scheduler_output))
        return super().execute_model(scheduler_output, *args, **kwargs)

    def _follow(self, orders: StepOrders) -> None:
        self._orders = orders
        if orders.rule is not None and self._draft_sampler is not None:
            self._verifier.use_rule(orders.rule)
        if self._draft_sampler is not None and orders.draft_len is not None:
            self._draft_sampler.want(orders.sampled_drafts)

    def _queue_report(self, faults: Tensor, agreed_len: int | None = None) -> None:
        nan_drafts = self._nan_drafts.take(len(faults)) if self._plan.extends_drafter else None
        setup = None
        if self._orders.asks_for_setup:
            backend = self._backend.name if self._plan.serves_sampling else "host"
            setup = {"backend": backend, "samples": self._draft_sampler is not None}
        news = StepReport(agreed_len=agreed_len, setup=setup)
        self._report = PendingReport(faults, nan_drafts, news)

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
                    traits.append(plan.drafts)
                traits += further_traits
            elif plan.argmax_because:
                traits.append("the host's own drafts, which the plugin cannot sample")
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
