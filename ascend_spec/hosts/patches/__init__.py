"""Lists the patches for faults of the hosts, and applies them. Each is a module of this package.

A patch of the config has `is_needed` and `apply`. Any other has one `Wrapper`, and is imported only
in its own process, on its own releases.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any, Literal

from vllm import envs
from vllm.config import VllmConfig

from ascend_spec.hosts import traits
from ascend_spec.hosts.patches import block_token_budget, lora_graphs, short_drafter
from ascend_spec.hosts.patching import Wrapper, overrides_of
from ascend_spec.hosts.planning.common import host_varies_length, options_of
from ascend_spec.hosts.planning.connectors import KV_POOL, connectors_of
from ascend_spec.hosts.planning.plan import Plan
from ascend_spec.hosts.releases import Releases
from ascend_spec.hosts.traits import V1_RUNNER, V2_RUNNER

Process = Literal["config", "frontend", "core", "worker"]
Condition = Callable[[Any], object]  # Of a `VllmConfig`.


@dataclass(frozen=True)
class Patch:
    name: str
    process: Process
    target: str  # The name of the host's class. The patch wraps each instance that is offered.
    releases: Releases
    upstream: str | None = None  # A public report of the fault, as repository#number.
    when: Condition = lambda config: True
    # Whether the stock host would give wrong tokens or stop later, in this command's ordinary use.
    essential: Condition = lambda config: False
    on_class: bool = False  # For a class whose instances come and go.


def _is_a_decode_node(config: Any) -> bool:
    transfer = config.kv_transfer_config
    return bool(config.speculative_config and transfer and transfer.is_kv_consumer)


def _recomputes_asynchronously(config: Any) -> bool:
    return "AsyncRecompute" in str(config.scheduler_config.scheduler_cls)


def _drafts_for_a_hybrid(config: Any) -> bool:
    return bool(config.speculative_config and config.model_config.is_hybrid)


def _drafts_while_reasoning(config: Any) -> bool:
    return bool(config.speculative_config and config.structured_outputs_config.reasoning_parser)


def _drafts_beside_embeds(config: Any) -> bool:
    return bool(config.speculative_config and config.model_config.enable_prompt_embeds)


def _drafts_beside_full_graphs(config: Any) -> bool:
    has_full_graphs = config.compilation_config.cudagraph_mode.has_full_cudagraphs()
    return bool(config.speculative_config and has_full_graphs)


def _replaces_a_windowed_models_tables(config: Any) -> bool:
    has_a_window = not config.model_config.use_mla and config.model_config.get_sliding_window()
    return bool(has_a_window) and not traits.KEEPS_A_WINDOWED_MODELS_TABLES.holds()


def _may_use_outlines(config: Any) -> bool:
    """Includes "auto", which takes it where the other back ends fail."""
    return config.structured_outputs_config.backend in ("auto", "outlines")


def _drafts_under_outlines(config: Any) -> bool:
    is_chosen = config.structured_outputs_config.backend == "outlines"
    return bool(config.speculative_config and is_chosen)


def _limits_the_drafter(config: Any) -> bool:
    limit = config.speculative_config and config.speculative_config.max_model_len
    return bool(limit and limit < config.model_config.max_model_len)


def _has_lm_head_tp(config: Any) -> bool:
    finegrained = config.additional_config.get("finegrained_tp_config", {})
    return bool(finegrained.get("lmhead_tensor_parallel_size"))


def _is_asynchronous(config: Any) -> bool:
    return bool(config.scheduler_config.async_scheduling)


def _drafts_asynchronously(config: Any) -> bool:
    return bool(config.speculative_config and _is_asynchronous(config))


def _has_a_kv_pool(config: Any) -> bool:
    return KV_POOL in connectors_of(config)


def _fills_a_pool_in_stages(config: Any) -> bool:
    is_staged = config.parallel_config.pipeline_parallel_size > 1
    return is_staged and _has_a_kv_pool(config)


def _pools_a_hybrid(config: Any) -> bool:
    return _has_a_kv_pool(config) and config.model_config.is_hybrid


def _may_sleep(config: Any) -> bool:
    return bool(config.model_config.enable_sleep_mode)


def _replays_several_lengths(config: Any) -> bool:
    varies = host_varies_length(config) or options_of(config).draft_len_schedule
    return bool(varies and not config.speculative_config.enable_adaptive_verification)


# Patches wrap a method in this order, so a later one runs first and calls an earlier one.
# fmt: off
PATCHES = (
    Patch("short_drafter", "config", "ModelConfig", V1_RUNNER,
          when=short_drafter.is_needed, essential=lambda _: True),
    Patch("block_token_budget", "config", "SchedulerConfig", V1_RUNNER,
          "vllm-ascend#12940", when=block_token_budget.is_needed),
    Patch("lora_graphs", "config", "CompilationConfig", V1_RUNNER,
          when=lora_graphs.is_needed),
    Patch("stop_string_in_draft", "frontend", "OutputProcessor", V1_RUNNER,
          "vllm#47616", when=lambda _: not envs.VLLM_USE_RUST_FRONTEND),
    Patch("token_by_token_stream", "frontend", "OutputProcessor", Releases(23),
          when=lambda config: config.speculative_config and not envs.VLLM_USE_RUST_FRONTEND),

    Patch("cache_reset", "core", "Scheduler", Releases(23, 25), "vllm#49620"),
    Patch("broken_grammar", "core", "Scheduler", Releases(23, 25), "vllm#43920"),
    Patch("grammar_after_reasoning", "core", "StructuredOutputManager", Releases(23, 26),
          "vllm#44297", when=_drafts_while_reasoning),
    Patch("resume_after_pause", "core", "Scheduler", V1_RUNNER, when=_drafts_asynchronously),
    Patch("outlines_end", "core", "StructuredOutputManager", V1_RUNNER, when=_may_use_outlines,
          essential=_drafts_under_outlines),
    Patch("streaming_input", "core", "Scheduler", Releases(23), "vllm#43683",
          when=lambda config: V1_RUNNER.holds() or config.model_config.is_hybrid),
    Patch("drafter_length_limit", "core", "Scheduler", Releases(23), when=_limits_the_drafter),
    Patch("hybrid_cached_state", "core", "Scheduler", Releases(23, 26),
          when=_drafts_for_a_hybrid, essential=lambda _: True),
    Patch("hybrid_first_token", "core", "Scheduler", Releases(25),
          when=_drafts_for_a_hybrid, essential=lambda _: True),
    Patch("recompute_padding", "core", "RecomputeScheduler", Releases(23, 24),
          when=_is_a_decode_node, essential=_recomputes_asynchronously),
    Patch("nan_in_last_state", "core", "KVCacheManager", V2_RUNNER, when=_pools_a_hybrid),

    Patch("cache_reset_runner", "worker", "NPUModelRunner", Releases(23, 25), "vllm#49620"),
    Patch("resume_after_pause_runner", "worker", "NPUModelRunner", V1_RUNNER,
          when=_drafts_asynchronously),
    Patch("streaming_input_runner", "worker", "NPUModelRunner", V1_RUNNER, "vllm#42655"),
    Patch("thinking_budget", "worker", "NPUModelRunner", traits.IGNORES_THINKING_BUDGETS,
          when=lambda config: config.reasoning_config),
    Patch("padded_prompts", "worker", "NPUInputBatch", V1_RUNNER),
    Patch("ngram_at_the_limit", "worker", "AscendNgramProposer", Releases(23, 23),
          "vllm-ascend#11323"),
    Patch("drafts_at_the_limit", "worker", "NPUModelRunner", traits.SKIPS_DRAFTS_AT_THE_LIMIT,
          when=lambda config: config.speculative_config),
    Patch("token_count_at_the_limit", "worker", "NPUModelRunner", V1_RUNNER,
          when=_drafts_asynchronously),
    Patch("parallel_drafts_at_the_limit", "worker", "AscendSpecDecodeBaseProposer", V1_RUNNER,
          "vllm-ascend#16512"),
    Patch("idle_rank_batch", "worker", "AscendSpecDecodeBaseProposer", V1_RUNNER,
          when=_has_lm_head_tp),
    Patch("chunked_draft_input", "worker", "AscendSpecDecodeBaseProposer", V1_RUNNER),
    Patch("stale_draft_input", "worker", "AscendSpecDecodeBaseProposer", V1_RUNNER),
    Patch("stale_draft_kv_v1", "worker", "AscendSpecDecodeBaseProposer", V1_RUNNER),
    Patch("draft_rope_by_pass", "worker", "AscendSpecDecodeBaseProposer", V1_RUNNER,
          when=lambda config: config.model_config.use_mla),
    Patch("stale_draft_kv_v2", "worker", "AutoRegressiveSpeculator", V2_RUNNER),
    Patch("hybrid_state_table", "worker", "AscendGDNAttentionMetadataBuilder", V1_RUNNER,
          "vllm#39273", when=_drafts_for_a_hybrid, essential=lambda _: True),
    Patch("hybrid_accepted_counts", "worker", "NPUModelRunner",
          traits.KEEPS_ACCEPTED_COUNTS_IN_THE_BATCH,
          when=_drafts_for_a_hybrid, essential=lambda _: True),
    Patch("hybrid_rewind", "worker", "NPUModelRunner", V1_RUNNER,
          "vllm#39273", when=_drafts_for_a_hybrid, essential=lambda _: True),
    Patch("hybrid_prompt_rows", "worker", "NPUModelRunner", V1_RUNNER,
          when=_drafts_for_a_hybrid, essential=lambda _: True),
    Patch("replay_by_layer", "worker", "NPUModelRunner", Releases(23, 28),
          when=_drafts_beside_full_graphs, essential=_replaces_a_windowed_models_tables),
    Patch("embeds_beside_drafts", "worker", "NPUModelRunner", V1_RUNNER,
          "vllm#57356", when=_drafts_beside_embeds, essential=_is_asynchronous),
    Patch("sleeping_drafter_v1", "worker", "NPUWorker", V1_RUNNER, when=_may_sleep),
    Patch("sleeping_drafter_v2", "worker", "NPUWorker", V2_RUNNER, when=_may_sleep),
    Patch("nan_in_kv_pool", "worker", "KVPoolWorker", Releases(23), when=_has_a_kv_pool),
    Patch("nan_in_layerwise_pool", "worker", KV_POOL, Releases(23), when=_has_a_kv_pool),
    Patch("nan_in_a_stage_v1", "worker", "NPUModelRunner", V1_RUNNER, when=_has_a_kv_pool),
    Patch("nan_in_a_stage_v2", "worker", "NPUModelRunner", V2_RUNNER,
          when=_fills_a_pool_in_stages),
    Patch("mla_replay_length", "worker", "MLAParamProvider", V2_RUNNER,
          when=_replays_several_lengths, on_class=True),
)
# fmt: on


def choose(plan: Plan, vllm_config: VllmConfig) -> Plan:
    """Returns the plan with the patches that this release and config may need."""
    chosen = (patch for patch in PATCHES if patch.releases.holds() and patch.when(vllm_config))
    return replace(plan, patches=tuple(patch.name for patch in chosen))


def essential_patch(vllm_config: VllmConfig, plan: Plan | None) -> str | None:
    """Returns a patch without which this config must not be served, and which it does not have."""
    if V1_RUNNER.holds() and envs.VLLM_USE_V2_MODEL_RUNNER:
        return None  # We know the faults of the other runner alone.
    applied = in_the_config(plan) if plan else []
    missing = (patch for patch in PATCHES if patch.releases.holds() and patch.name not in applied)
    return next((patch.name for patch in missing if _is_essential(patch, vllm_config)), None)


def _is_essential(patch: Patch, vllm_config: VllmConfig) -> bool:
    try:
        return bool(patch.essential(vllm_config) and patch.when(vllm_config))
    except Exception:  # A host that does not fit may not answer, and then its tokens are in doubt.
        return patch.process != "config"  # No fault of the config changes a token.


def in_the_config(plan: Plan) -> list[str]:
    return [patch.name for patch in _rows(plan.patches, "config")]


def modules_in(process: Process, names: Iterable[str]) -> list[str]:
    return [f"ascend_spec.hosts.patches.{patch.name}" for patch in _rows(names, process)]


def apply_to_config(plan: Plan, vllm_config: VllmConfig) -> Plan:
    """Changes the config, and returns the plan with a warning for each change."""
    for name in in_the_config(plan):
        plan = plan.warning(import_module(f"{__name__}.{name}").apply(vllm_config))
    return plan


def apply(process: Process, plan: Plan, offered: Sequence[object], *args: object) -> Plan:
    """Wraps the targets among `offered`, and returns the plan less the patches that found none.

    `args` follow the target in each wrapper's constructor.
    """
    unused = set()
    for patch in _rows(plan.patches, process):
        # By name, since vllm-ascend replaces some of vLLM's classes in their modules.
        targets = [o for o in offered if patch.target in [c.__name__ for c in type(o).__mro__]]
        wrappers = [wrapper_of(patch)(target, *args) for target in targets]
        for wrapper in (fitting := [wrapper for wrapper in wrappers if wrapper.fits()]):
            wrapper.attach()
        if patch.on_class:
            _wrap_class(patch)
        elif not fitting:
            unused.add(patch.name)
    return replace(plan, patches=tuple(name for name in plan.patches if name not in unused))


def wrapper_of(patch: Patch) -> type[Wrapper]:
    module = import_module(f"{__name__}.{patch.name}")
    own = (v for v in vars(module).values() if getattr(v, "__module__", None) == module.__name__)
    return next(cls for cls in own if isinstance(cls, type) and issubclass(cls, Wrapper))


def stacks() -> dict[str, list[str]]:
    """Returns each method that several of this release's patches wrap, with those in order."""
    by_method = defaultdict(list)
    for patch in PATCHES:
        if patch.releases.holds() and patch.process != "config":
            for method in overrides_of(wrapper_of(patch)):
                by_method[f"{patch.target}.{method}"].append(patch.name)
    return {method: names for method, names in by_method.items() if len(names) > 1}


@functools.cache
def _wrap_class(patch: Patch) -> None:
    wrapper = wrapper_of(patch)
    wrapper(wrapper.HOST).attach()


def _rows(names: Iterable[str], process: Process | None = None) -> list[Patch]:
    return [patch for patch in PATCHES if patch.name in names and process in (None, patch.process)]
