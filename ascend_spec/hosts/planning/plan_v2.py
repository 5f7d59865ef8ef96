"""Makes the plan for the V2 model runner, and refuses options that cannot work with it."""

from dataclasses import replace

from vllm.config import SpeculativeConfig, VllmConfig

from ascend_spec.hosts.planning.command import leaves_the_kind_of_draft_open
from ascend_spec.hosts.planning.common import options_of, plan_for
from ascend_spec.hosts.planning.plan import Plan
from ascend_spec.hosts.planning.storage import given_options
from ascend_spec.options import CannotServe, ConfigError
from ascend_spec.policy.draft_mode import DraftMode

_SPECULATORS = "vllm.v1.worker.gpu.spec_decode"
_EXTENDED = (
    f"{_SPECULATORS}.eagle.speculator.EagleSpeculator",
    f"{_SPECULATORS}.mtp.speculator.MTPSpeculator",
    f"{_SPECULATORS}.standalone_ar.speculator.StandaloneARSpeculator",
    f"{_SPECULATORS}.dflash.speculator.DFlashSpeculator",
    f"{_SPECULATORS}.dspark.speculator.DSparkSpeculator",
)
_WITHOUT_LOGITS = ("ngram", "ngram_gpu", "suffix")


def make_plan(vllm_config: VllmConfig) -> Plan:
    if vllm_config.diffusion_config is not None:
        raise CannotServe("diffusion models are not supported")
    if (choice := options_of(vllm_config).drafter_sp) != "auto":
        raise ConfigError(
            f'drafter_sp="{choice}" cannot work: on this host each draft model does its own '
            "sequence parallelism. Remove it."
        )
    if options_of(vllm_config).sharded_sampling:
        raise ConfigError(
            "sharded_sampling is for vllm-ascend 0.23 to 0.30. This host has its own flag for it: "
            "use --enable-batch-sharded-sampling."
        )
    speculative = vllm_config.speculative_config
    plan = plan_for(
        vllm_config,
        extends_drafter=_extends_drafter(speculative),
        host_only=_host_only_feature(vllm_config),
        obstacle=_sampled_draft_obstacle(vllm_config),
        lookup_obstacle=speculative and _lookup_obstacle(speculative),
    )
    if _has_pcp(vllm_config) and plan.draft_mode is DraftMode.ADAPTIVE:
        return replace(plan, requested_rule="coupled")
    return plan


def _has_pcp(vllm_config: VllmConfig) -> bool:
    return bool(vllm_config.parallel_config.prefill_context_parallel_size > 1)


def _extends_drafter(speculative: SpeculativeConfig | None) -> bool:
    return speculative is not None and speculative.speculator_config.speculator_class in _EXTENDED


def _host_only_feature(vllm_config: VllmConfig) -> str | None:
    model, speculative = vllm_config.model_config, vllm_config.speculative_config
    host_sampler = vllm_config.additional_config.get("rejection_sampler_config", {})
    features = {
        "enable_entropy_verify": host_sampler.get("enable_entropy_verify"),
        "watermarking": vllm_config.watermark_config is not None,
        "enable_trace_replay": model.enable_trace_replay,
        "return_sampling_mask": model.return_sampling_mask,
        "use_fp64_gumbel": model.use_fp64_gumbel,
    }
    if speculative is not None:
        method, obstacle = speculative.rejection_sample_method, _sampled_draft_obstacle(vllm_config)
        # Without the q of such drafts, we would accept fewer of them than the host does.
        host_samples = speculative.draft_sample_method == "probabilistic" and obstacle
        features |= {
            f'rejection_sample_method="{method}"': method not in ("standard", "block"),
            f"sampled drafts with {obstacle}": host_samples
            and speculative.method not in _WITHOUT_LOGITS,
        }
    return next((name for name, is_on in features.items() if is_on), None)


def _lookup_obstacle(speculative: SpeculativeConfig) -> str | None:
    if speculative.enable_adaptive_verification:
        return "enable_adaptive_verification, which needs the drafter's confidence in each draft"
    return "prefill_context_kv_only" if speculative.prefill_context_kv_only else None


def _may_couple_all_drafts(vllm_config: VllmConfig) -> bool:
    return (
        leaves_the_kind_of_draft_open()
        and given_options(vllm_config).get("verification", "coupled") == "coupled"
        and vllm_config.speculative_config.rejection_sample_method == "standard"
    )


def _sampled_draft_obstacle(vllm_config: VllmConfig) -> str | None:
    speculative = vllm_config.speculative_config
    if speculative is not None and not _extends_drafter(speculative):
        return f"the host's {speculative.method} drafter"
    # Its ranks all verify the first one's drafts, whose q the others lack. `coupled` needs none.
    if (
        speculative is not None
        and _has_pcp(vllm_config)
        and not _may_couple_all_drafts(vllm_config)
    ):
        return "prefill context parallelism"
    if speculative is not None and speculative.use_local_argmax_reduction:
        return "use_local_argmax_reduction"
    if speculative is not None and speculative.prefill_context_kv_only:
        return "prefill_context_kv_only"
    return None
