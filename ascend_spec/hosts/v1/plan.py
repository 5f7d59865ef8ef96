"""Reads the user's config into a plan, and refuses what cannot work on this host."""

from importlib.metadata import entry_points

from vllm.config import SpeculativeConfig, VllmConfig
from vllm_ascend.utils import enable_sp

from ascend_spec.hosts.plan import Plan, given_options, options_of
from ascend_spec.ops.noise import MAX_DRAFTS, MAX_VOCAB
from ascend_spec.options import OFF_SWITCH, ConfigError

_EXTENDED_METHODS = ("eagle", "eagle3", "mtp", "draft_model")
# Dense, although its config inherits the expert counts of its target.
_DENSE_DRAFTER = "Eagle3DeepseekV2ForCausalLM"


def make_plan(vllm_config: VllmConfig) -> Plan:
    options, given = options_of(vllm_config), given_options(vllm_config)
    speculative, additional = vllm_config.speculative_config, vllm_config.additional_config
    _check_limits(vllm_config)
    drafter_uses_sp(vllm_config)
    warnings = []

    method = options.verification
    if feature := _host_only_feature(vllm_config):
        if asked := [name for name in ("verification", "backend") if name in given]:
            raise ConfigError(
                f"option {asked[0]} needs the plugin's sampler, but {feature} needs the host's. "
                "Remove one of the two."
            )
        warnings.append(f"keeping the host's sampler, because only it does {feature}.")
    elif additional.get("rejection_sampler_config", {}).get("enable_block_verify"):
        if given.get("verification", "block") != "block":
            raise ConfigError(
                f'enable_block_verify means verification="block", but verification is '
                f'"{method}". Remove one of the two.'
            )
        method = "block"
        warnings.append(
            'enable_block_verify runs as verification="block", which is lossless. Expect a lower '
            "acceptance rate than the stock host reports with it: that figure came from bias."
        )
    if not feature and additional.get("enable_async_exponential"):
        warnings.append("enable_async_exponential is off: the plugin's sampler has its own noise.")

    sampled_drafts = speculative is not None and speculative.draft_sample_method == "probabilistic"
    if sampled_drafts and (obstacle := feature or _sampled_draft_obstacle(vllm_config)):
        sampled_drafts = False
        warnings.append(f'draft_sample_method="probabilistic" has no effect with {obstacle}.')
    elif not sampled_drafts and method != "standard" and extends_drafter(speculative):
        warnings.append(
            f'verification="{method}" accepts more with draft_sample_method="probabilistic".'
        )
    return Plan(
        options=options,
        method=method,
        own_sampler=not feature,
        sampled_drafts=sampled_drafts,
        warnings=tuple(warnings),
    )


def extends_drafter(speculative: SpeculativeConfig | None) -> bool:
    return (
        speculative is not None
        and speculative.method in _EXTENDED_METHODS
        and not speculative.use_step3p5_mtp()
    )


def drafter_uses_sp(vllm_config: VllmConfig) -> bool:
    speculative, choice = vllm_config.speculative_config, options_of(vllm_config).drafter_sp
    if not extends_drafter(speculative):
        if choice != "auto":
            raise ConfigError(
                f'drafter_sp="{choice}" applies to {", ".join(_EXTENDED_METHODS)} drafters, '
                "Step3.5 aside. Remove it."
            )
        return False
    draft = speculative.draft_model_config
    # Under FlashComm1 the host builds MoE layers that expect sliced tokens.
    needed = enable_sp(vllm_config) and draft.is_moe and _DENSE_DRAFTER not in draft.architectures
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
        else:
            return True
        raise ConfigError(f'drafter_sp="on" needs {need}. Or use "auto".')
    return bool(needed)


def _host_only_feature(vllm_config: VllmConfig) -> str | None:
    speculative, additional = vllm_config.speculative_config, vllm_config.additional_config
    if additional.get("enable_reduce_sample"):
        return "enable_reduce_sample"
    if additional.get("rejection_sampler_config", {}).get("enable_entropy_verify"):
        return "enable_entropy_verify"
    if speculative is not None:
        method = speculative.rejection_sample_method
        return None if method == "standard" else f'rejection_sample_method="{method}"'
    if vllm_config.model_config.logits_processors or entry_points(group="vllm.logits_processors"):
        return "custom logits processors"
    return None


def _sampled_draft_obstacle(vllm_config: VllmConfig) -> str | None:
    speculative = vllm_config.speculative_config
    if not extends_drafter(speculative):
        return f"the host's {speculative.method} drafter"
    if speculative.parallel_drafting:
        return "parallel_drafting"
    if speculative.target_parallel_config.prefill_context_parallel_size > 1:
        return "prefill context parallelism"
    return None


def _check_limits(vllm_config: VllmConfig) -> None:
    for name, value, limit in (
        ("num_speculative_tokens", vllm_config.num_speculative_tokens, MAX_DRAFTS),
        ("the vocabulary", vllm_config.model_config.get_vocab_size(), MAX_VOCAB),
    ):
        if value > limit:
            raise ConfigError(
                f"{name} may be {limit:,} at most, got {value:,}. "
                f"Set {OFF_SWITCH}=0 to run the stock host."
            )
