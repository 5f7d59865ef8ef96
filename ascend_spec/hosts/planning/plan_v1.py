"""Makes the plan for the V1 model runner, and refuses options that cannot work with it."""

from dataclasses import replace
from importlib.metadata import entry_points

from vllm.config import CUDAGraphMode, SpeculativeConfig, VllmConfig
from vllm_ascend.utils import enable_sp

from ascend_spec.hosts import traits
from ascend_spec.hosts.planning.common import (
    host_varies_length,
    options_of,
    plan_for,
    ranks_draft_in_step,
    uses_context_parallelism,
)
from ascend_spec.hosts.planning.plan import Plan
from ascend_spec.options import CannotServe, ConfigError

if traits.HAS_A_DEVICE_CONFIG_MODULE.holds():
    from vllm_ascend.device.device_config import is_310p
else:
    from vllm_ascend.utils import is_310p

BLOCK_METHODS = ("dflash", "dspark")  # These make all drafts in one pass.
_EXTENDED_METHODS = ("eagle", "eagle3", "mtp", "draft_model", *BLOCK_METHODS)
# These have a drafting loop or a cache layout of their own.
_UNEXTENDED_DRAFTERS = {"DFlash2DraftModel", "Glm5NextMTPModel"}
# Dense, although its config inherits the expert counts of its target.
_DENSE_DRAFTER = "Eagle3DeepseekV2ForCausalLM"
_MOST_LENGTHS = 8
_MOST_HYBRID_DRAFTS = 15  # With more, the gated delta kernel skips the batch and says nothing.


def make_plan(vllm_config: VllmConfig) -> Plan:
    speculative, additional = vllm_config.speculative_config, vllm_config.additional_config
    is_gated_delta = hasattr(vllm_config.model_config.hf_text_config, "linear_num_key_heads")
    if is_gated_delta and vllm_config.num_speculative_tokens > _MOST_HYBRID_DRAFTS:
        raise CannotServe(
            f"num_speculative_tokens may be {_MOST_HYBRID_DRAFTS} at most on a hybrid model"
        )
    host_only = _host_only_feature(vllm_config)
    block = additional.get("rejection_sampler_config", {}).get("enable_block_verify")
    plan = plan_for(
        vllm_config,
        extends_drafter=_extends_drafter(speculative),
        host_only=host_only,
        block_by="enable_block_verify" if block else None,
        obstacle=speculative and _sampled_draft_obstacle(vllm_config),
        lookup_obstacle=speculative and _lookup_obstacle(vllm_config),
    )
    plan = replace(plan, drafter_sp=_drafter_uses_sp(vllm_config))
    if host_only and _asks_to_sample(speculative) and not traits.SAMPLES_DRAFTS.holds():
        plan = plan.warning(f'draft_sample_method="probabilistic" has no effect with {host_only}.')
    if block and not host_only:
        plan = plan.warning(
            'enable_block_verify runs as verification="block", which is lossless. Expect a lower '
            "acceptance rate than the stock host reports with it: that figure came from bias."
        )
    if additional.get("enable_async_exponential") and not host_only:
        plan = plan.warning("enable_async_exponential is off: the plugin draws its own noise.")
    choice = options_of(vllm_config).drafter_sp
    if choice != "auto" and not traits.LEAVES_DRAFTER_SP_TO_THE_PROPOSER.holds():
        plan = plan.warning(
            f'drafter_sp="{choice}" has no effect: on this release each draft model does its own '
            "sequence parallelism."
        )
    has_graphs = vllm_config.compilation_config.cudagraph_mode != CUDAGraphMode.NONE
    if (
        plan.drafter_sp
        and not _needs_sp(vllm_config)
        and has_graphs
        and not speculative.enforce_eager
    ):
        plan = replace(plan, eager_drafter=True).falling_back("graphs")
        plan = plan.warning(
            "the drafter runs without graphs, which the host rules out for a dense one under SP."
        )
    if plan.sharded:
        _check_sharding_can_work(vllm_config)
    if plan.lengths:
        _check_schedule_can_work(vllm_config, plan)
        if vllm_config.compilation_config.cudagraph_mode == CUDAGraphMode.FULL_AND_PIECEWISE:
            plan = plan.warning("steps with fewer drafts than the most run as piecewise graphs.")
    return plan


def _extends_drafter(speculative: SpeculativeConfig | None) -> bool:
    return (
        speculative is not None
        and speculative.method in _EXTENDED_METHODS
        and not (speculative.use_step3p5_mtp() or speculative.use_gemma4_mtp())
        and _UNEXTENDED_DRAFTERS.isdisjoint(speculative.draft_model_config.architectures or ())
    )


def _asks_to_sample(speculative: SpeculativeConfig | None) -> bool:
    return speculative is not None and speculative.draft_sample_method == "probabilistic"


def _drafter_uses_sp(vllm_config: VllmConfig) -> bool:
    speculative, choice = vllm_config.speculative_config, options_of(vllm_config).drafter_sp
    if not traits.LEAVES_DRAFTER_SP_TO_THE_PROPOSER.holds():
        return False
    if not _extends_drafter(speculative) or speculative.method == "dspark":
        if choice != "auto":
            raise ConfigError(
                f'drafter_sp="{choice}" applies to the drafters that the plugin extends, other '
                "than DSpark. Remove it."
            )
        return False
    needed = _needs_sp(vllm_config)
    if choice == "off" and needed:
        raise ConfigError(
            'drafter_sp="off" cannot work: under FlashComm1 the host\'s MoE layers, which this '
            'drafter has, need sequence parallelism. Use "auto", or disable FlashComm1.'
        )
    if choice == "on" and not needed:
        tensor_parallel_size = speculative.target_parallel_config.tensor_parallel_size
        if not enable_sp(vllm_config):
            need = 'FlashComm1: add "enable_flashcomm1": true to --additional-config'
        elif speculative.draft_tensor_parallel_size != tensor_parallel_size:
            need = "the target's tensor parallelism: remove draft_tensor_parallel_size"
        elif speculative.target_model_config.is_multimodal_model:
            need = "a text-only target, for a dense drafter"
        elif ranks_draft_in_step(vllm_config):
            need = "a MoE drafter under data parallelism"
        elif speculative.method == "dflash":
            need = "a drafter other than DFlash"
        else:
            return True
        raise ConfigError(f'drafter_sp="on" needs {need}. Or use "auto".')
    return needed


def _needs_sp(vllm_config: VllmConfig) -> bool:
    """Returns whether the drafter has MoE layers that expect sliced tokens, as under FlashComm1."""
    draft = vllm_config.speculative_config.draft_model_config
    return bool(
        enable_sp(vllm_config) and draft.is_moe and _DENSE_DRAFTER not in draft.architectures
    )


def _host_only_feature(vllm_config: VllmConfig) -> str | None:
    speculative, additional = vllm_config.speculative_config, vllm_config.additional_config
    if additional.get("enable_reduce_sample"):
        return "enable_reduce_sample"
    if additional.get("rejection_sampler_config", {}).get("enable_entropy_verify"):
        return "enable_entropy_verify"
    if speculative is not None:
        method = speculative.rejection_sample_method
        if method not in ("standard", "block"):
            return f'rejection_sample_method="{method}"'
        # Without the q of such drafts, we would accept fewer of them than the host does.
        host_samples = _asks_to_sample(speculative) and traits.SAMPLES_DRAFTS.holds()
        has_logits = speculative.use_eagle() or speculative.uses_draft_model()
        obstacle = host_samples and has_logits and _sampled_draft_obstacle(vllm_config)
        return f"sampled drafts with {obstacle}" if obstacle else None
    if vllm_config.model_config.logits_processors or entry_points(group="vllm.logits_processors"):
        return "custom logits processors"
    return None


def _sampled_draft_obstacle(vllm_config: VllmConfig) -> str | None:
    speculative = vllm_config.speculative_config
    if not _extends_drafter(speculative):
        return f"the host's {speculative.method} drafter"
    if speculative.parallel_drafting and speculative.method not in BLOCK_METHODS:
        return "parallel_drafting"
    if speculative.target_parallel_config.prefill_context_parallel_size > 1:
        return "prefill context parallelism"
    if vllm_config.additional_config.get("dynamic_spec_config", {}).get("method"):
        return "dynamic_spec_config"  # It cuts each request's drafts short by their logits.
    return None


def _lookup_obstacle(vllm_config: VllmConfig) -> str | None:
    speculative, additional = vllm_config.speculative_config, vllm_config.additional_config
    is_block = speculative.method in BLOCK_METHODS
    # These size a block drafter's queries by K, so only a shorter block is ruled out.
    is_shortened = is_block and options_of(vllm_config).lookup_drafts
    is_v4 = hasattr(vllm_config.model_config.hf_text_config, "compress_ratios")
    is_all_full = vllm_config.compilation_config.cudagraph_mode == CUDAGraphMode.FULL
    obstacles = {
        "parallel_drafting": speculative.parallel_drafting and not is_block,
        "context parallelism": uses_context_parallelism(vllm_config),
        "dynamic_spec_config": additional.get("dynamic_spec_config", {}).get("method"),
        "num_speculative_tokens_per_batch_size": host_varies_length(vllm_config),
        f"{speculative.method} drafts for DeepSeek-V4 on this release": is_shortened and is_v4,
        f"{speculative.method} drafts under cudagraph_mode FULL": is_shortened and is_all_full,
    }
    return next((name for name, is_on in obstacles.items() if is_on), None)


def _check_sharding_can_work(vllm_config: VllmConfig) -> None:
    parallel = vllm_config.parallel_config
    if parallel.tensor_parallel_size == 1:
        raise ConfigError("sharded_sampling needs --tensor-parallel-size above 1. Remove it.")
    finegrained = vllm_config.additional_config.get("finegrained_tp_config", {})
    launched_outside = parallel.distributed_executor_backend == "external_launcher"
    obstacles = {
        "lmhead_tensor_parallel_size": finegrained.get("lmhead_tensor_parallel_size"),
        "LoRA": vllm_config.lora_config is not None,
        "prefill context parallelism": parallel.prefill_context_parallel_size > 1,
        "a pipeline under external_launcher": launched_outside
        and parallel.pipeline_parallel_size > 1,
    }
    if obstacle := next((name for name, is_on in obstacles.items() if is_on), None):
        raise ConfigError(
            f"sharded_sampling cannot work with {obstacle}, which lays out the logits in its own "
            "way. Remove one of the two."
        )


def _check_schedule_can_work(vllm_config: VllmConfig, plan: Plan) -> None:
    speculative, parallel = vllm_config.speculative_config, vllm_config.parallel_config
    graphs, model = vllm_config.compilation_config.cudagraph_mode, vllm_config.model_config
    by_length = graphs == CUDAGraphMode.FULL_DECODE_ONLY
    finegrained = vllm_config.additional_config.get("finegrained_tp_config", {})
    lays_out_graphs_itself = {
        "DeepSeek-V4's attention": hasattr(model.hf_text_config, "compress_ratios"),
        "pipeline parallelism": parallel.pipeline_parallel_size > 1,
        "Xlite": vllm_config.additional_config.get("xlite_graph_config", {}).get("enabled"),
        "310P": is_310p(),
    }
    obstacle = next((name for name, is_on in lays_out_graphs_itself.items() if is_on), None)
    if host_varies_length(vllm_config):
        cause, remedy = "num_speculative_tokens_per_batch_size", "Remove that"
    elif graphs == CUDAGraphMode.FULL:
        cause = "cudagraph_mode FULL, which captures the longest draft alone"
        remedy = "Use FULL_DECODE_ONLY"
    elif by_length and obstacle:
        cause, remedy = f"FULL_DECODE_ONLY graphs under {obstacle}", "Use PIECEWISE"
    elif by_length and len(plan.lengths) > _MOST_LENGTHS:
        cause, remedy = f"more than {_MOST_LENGTHS} lengths under full graphs", "Name fewer"
    elif (by_length or plan.ranks_share_a_length) and _has_its_own_loop(speculative):
        cause = f"the host's {speculative.method} drafter, under full graphs or on a MoE's ranks"
        remedy = "Use PIECEWISE on independent servers"
    elif finegrained.get("lmhead_tensor_parallel_size"):
        cause = "lmhead_tensor_parallel_size, whose ranks pad their logits to the longest draft"
        remedy = "Switch that off"
    elif speculative.parallel_drafting and speculative.method not in BLOCK_METHODS:
        cause, remedy = "parallel_drafting, which drafts all tokens at once", "Switch that off"
    elif uses_context_parallelism(vllm_config):
        cause, remedy = "context parallelism, which fixes the length", "Switch that off"
    else:
        if speculative.parallel_drafting:
            refuse_a_captured_drafter(vllm_config, f"{speculative.method} drafts")
        return
    raise ConfigError(
        f"draft_len_schedule cannot work with {cause}. {remedy}, or remove the schedule."
    )


def refuse_a_captured_drafter(vllm_config: VllmConfig, cause: str) -> None:
    """Refuses a schedule under which the drafter makes more drafts than a step has verified.

    The host captures a drafter only for as many as that, so it would lose its full graphs.
    """
    speculative = vllm_config.speculative_config
    is_eager = speculative.enforce_eager or speculative.method in ("draft_model", "dspark")
    has_full_graphs = vllm_config.compilation_config.cudagraph_mode.has_full_cudagraphs()
    if has_full_graphs and _extends_drafter(speculative) and not is_eager:
        raise ConfigError(
            f"draft_len_schedule would cost the drafter its full graphs, with {cause}. Add "
            '"enforce_eager": true to --speculative-config, or remove the schedule.'
        )


def _has_its_own_loop(speculative: SpeculativeConfig) -> bool:
    """Returns whether the drafter runs a model whose passes the plugin cannot shorten."""
    without_a_model = ("ngram", "ngram_gpu", "suffix")
    return not _extends_drafter(speculative) and speculative.method not in without_a_model
