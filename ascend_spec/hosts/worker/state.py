"""Holds the parts of a step that both model runners share."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from vllm.config import ModelConfig, VllmConfig

from ascend_spec.hosts.log import logger
from ascend_spec.hosts.messages import SpecStepConfig
from ascend_spec.hosts.patching import Wrapper
from ascend_spec.hosts.planning.features import unknown_cache
from ascend_spec.hosts.planning.plan import Plan
from ascend_spec.hosts.worker.device import synchronize
from ascend_spec.hosts.worker.reports import StepReporter
from ascend_spec.ops.interface import Backend
from ascend_spec.options import KEY
from ascend_spec.policy.draft_mode import DraftMode
from ascend_spec.policy.schedule import Shape
from ascend_spec.step.drafts import DraftSampler, slots_within
from ascend_spec.step.kv_blocks import wipe
from ascend_spec.step.lookup import Lookup, write_contexts
from ascend_spec.step.verifier import Verifier


class SpecState:
    """Owns a worker's plan, verifier, draft sampler and reports."""

    def __init__(
        self,
        plan: Plan,
        backend: Backend,
        vllm_config: VllmConfig,
        *,
        max_num_reqs: int,
        device: torch.device,
        token_dtype: torch.dtype,  # That in which the host takes a step's tokens.
    ) -> None:
        model: ModelConfig = vllm_config.model_config
        self._cache_shape = (max_num_reqs, plan.num_passes, model.get_vocab_size())
        self.plan, self._dtype, self._device = plan, model.dtype, device
        mixes_rules = plan.draft_mode is DraftMode.ADAPTIVE
        self.verifier = Verifier(backend, None, token_dtype, mixes_rules, plan.is_offline)
        self.reporter = StepReporter(max_num_reqs, device, plan.extends_drafter)
        self.step_config = SpecStepConfig()
        self.ranks_vote_on_draws = False
        self.some_rank_draws: bool | None = None  # In this step, if ranks have voted on it.
        self._knows_the_cache = unknown_cache(vllm_config) is None
        self._max_model_len = model.max_model_len
        self._lookup: Lookup | None = None
        self._sampled: tuple[Sequence[str], Tensor]  # This step's requests, and their tokens.

    @property
    def draft_sampler(self) -> DraftSampler | None:
        return self.verifier.draft_sampler

    @property
    def drafts_shape_a_seeded_text(self) -> bool:
        return self.draft_sampler is not None and self.draft_sampler.shapes_a_seeded_text

    def revise(self, plan: Plan) -> None:
        """Changes the plan, for what shows only once the model is loaded."""
        self.plan = plan

    def begin_step(self, config: SpecStepConfig) -> None:
        self.step_config = config
        if (draft_sampler := self.draft_sampler) is not None:
            if config.rule is not None:
                self.verifier.use_rule(config.rule)
            if config.shape is not None:
                draft_sampler.want(config.sampled_drafts)
        if self._lookup is not None and config.lookup and config.lookup.new_contexts:
            write_contexts(self._lookup.contexts, config.lookup.new_contexts)

    def draft_instead(self, shape: Shape) -> None:
        """Overrules this rank's scheduler for one step, by the vote of all ranks."""
        self.step_config = replace(self.step_config, shape=shape)

    def let_ranks_vote_on_draws(self, can_all_vote: bool) -> None:
        self.ranks_vote_on_draws = can_all_vote

    def note_vote_on_draws(self, some_rank_draws: bool | None) -> None:
        self.some_rank_draws = some_rank_draws

    def note_sampled(self, req_ids: Sequence[str], token_ids: Tensor) -> None:
        self._sampled = req_ids, token_ids

    def completed(self, drafts: Tensor, shape: Shape) -> Tensor:
        """Returns [B, K]: the drafter's drafts, any that are looked up, and padding."""
        if self._lookup is not None and (order := self.step_config.lookup) is not None:
            req_ids, token_ids = self._sampled
            slots = [order.slots.get(name, self._lookup.spare_slot) for name in req_ids]
            may_replace = None
            if order.replaceable and shape.passes:
                may_replace = [name in order.replaceable for name in req_ids]
            own = drafts[: len(slots), : shape.passes].long()
            found, replaced = self._lookup.run(slots, token_ids, own, shape.lookups, may_replace)
            if replaced is not None:
                self.reporter.note_replaced(req_ids, replaced)
            if found is not own:
                drafts = found
                if self.draft_sampler is not None:
                    self.draft_sampler.drop_drafts(len(slots), shape.passes, replaced)
        if missing := self.plan.shape_of().length - drafts.shape[1]:
            # `pad` would run on the AI CPU for this dtype.
            return torch.cat([drafts, drafts.new_zeros(len(drafts), missing)], dim=1)
        return drafts

    def wipe_blocks(self, runner: object, num_blocks: int) -> None:
        """Zeroes the step's blocks in every layer, and waits: the scheduler then frees them."""
        if self._knows_the_cache:
            wipe(caches_to_wipe(runner), self.step_config.blocks_to_wipe, num_blocks, self._device)
            synchronize()

    def sample_drafts(self, slots: int | None = None) -> int:
        """Starts the draft sampler, and returns the bytes of its cache."""
        plan, backend = self.plan, self.verifier.backend
        sampler = DraftSampler(
            backend,
            plan.effective_rule,
            self._cache_shape,
            self._dtype,
            self._device,
            plan.draft_mode,
            slots,
        )
        self.verifier.sample_drafts_with(sampler)
        if (cache := sampler.cache) is None:
            return 0
        size = f"{cache.logits.nbytes / 2**20:.1f} MiB"
        layout = f"{' x '.join(map(str, cache.logits.shape))}, {self._dtype}"
        logger.info("%s: the draft-logit cache takes %s (%s).", KEY, size, layout)
        return cache.logits.nbytes

    def sample_drafts_within(self, free_bytes: int) -> None:
        """Starts the draft sampler with as many slots as fit, or settles for argmax drafts."""
        if slots := slots_within(free_bytes, self._cache_shape, self._dtype):
            self.sample_drafts(slots)
            return
        cause = "too little free device memory"
        plan = replace(self.plan, draft_mode=DraftMode.ARGMAX, argmax_because=cause)
        self.plan = plan.falling_back("sampled_drafts").warning(
            f"drafts are argmax, because of {cause}."
        )

    def start_lookup(self, free_bytes: int) -> None:
        """Makes room for the contexts. If only a rescue could use them, that must cost little."""
        sizes = self._cache_shape[0], self._max_model_len
        if self.plan.has_lookup_shapes or Lookup.num_bytes(*sizes) <= free_bytes // 8:
            self._lookup = Lookup(self.verifier.backend, *sizes, self._device)
        else:
            self.plan = replace(self.plan, rescues=False).falling_back("lookup")


class WorkerWrapper(Wrapper):
    """Wraps an object of the host's in a worker, with the plugin's state at hand."""

    def __init__(self, host: Any, state: SpecState) -> None:
        super().__init__(host)
        self.state = state


def caches_to_wipe(runner: Any) -> list[Tensor]:
    """Returns a runner's KV tensors, less constant scales and an offloader's buffers."""
    layers = runner.vllm_config.compilation_config.static_forward_context
    kept = [
        layer.kv_cache[index]
        for layer in layers.values()
        for index in getattr(layer, "static_kv_cache_components", ())
    ]
    kept += [pages for _, pages, _ in getattr(runner, "_c8_mxfp_v_scale_caches", ())]  # On 0.30.
    offloader = getattr(runner, "sparse_kv_offload_manager", None)
    for name, index in getattr(offloader, "get_topk_cache_components", tuple)():
        kept += layers[name].kv_cache[index : index + 1]
    # The runner's list lacks a layer that shares its index with another, as MTP's may.
    caches = [runner.kv_caches, [getattr(layer, "kv_cache", ()) for layer in layers.values()]]
    addresses = {part.data_ptr() for part in kept if isinstance(part, Tensor)}
    tensors = (cache for cache in tree_leaves(caches) if isinstance(cache, Tensor))
    return [cache for cache in tensors if cache.data_ptr() not in addresses]
