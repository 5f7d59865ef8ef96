"""Lists the features of an engine's config, and which of them are tested on each release."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

from ascend_spec.hosts import traits
from ascend_spec.hosts.planning.connectors import connectors_of, unguarded_connectors
from ascend_spec.hosts.planning.storage import given_options
from ascend_spec.hosts.releases import development_builds, host_series

_ALL, _V1_SUITE, _V2_SUITE = [*range(23, 31), 35], [23, 26, 30], [35]
# The releases on which the tests run each feature. A test holds this table against the suite.
_RUN_ON: dict[str, Sequence[int]] = {
    **dict.fromkeys(["GQA", "MLA", "full-decode graphs", "tensor parallelism"], _ALL),
    **dict.fromkeys(["mtp drafts", "eagle3 drafts", "draft_model drafts", "ngram drafts"], _ALL),
    **dict.fromkeys(["expert parallelism", "FlashComm1", "looked-up drafts"], _ALL),
    **dict.fromkeys(
        [
            *("hybrid GDN", "prefix caching on a hybrid", "sparse attention", "dflash drafts"),
            *("W8A8_DYNAMIC weights", "W4A8_DYNAMIC weights", "piecewise graphs", "sleep mode"),
            *("data parallelism", "external DP", "several nodes", "external_launcher"),
            *("disaggregation", "recompute scheduler", "balance scheduler", "LM-head TP"),
            "sharded sampling",
        ],
        (*_V1_SUITE, 35),
    ),
    "eagle drafts": _V1_SUITE,
    "sparse-attention CP": (23,),
    "LoRA": (*_V1_SUITE, 35),
    "dspark drafts": [26, 30, 35],
    **dict.fromkeys(
        [
            *("DeepSeek-V4's attention", "shared-expert DP", "images", "pipeline parallelism"),
            *("the connector MooncakeConnectorV1", "the connector MooncakeLayerwiseConnector"),
            *("the connector MooncakeHybridConnector", "the connector MultiConnector"),
            "the connector AscendStoreConnector",
        ],
        (23, 35),
    ),
    **dict.fromkeys(["prefill context parallelism", "decode context parallelism"], (35,)),
    **dict.fromkeys(["adaptive verification", "the connector MooncakeConnectorV2"], (35,)),
    **dict.fromkeys(["Qwen4's layers", "MiniMax-M3's layers"], (35,)),
    **dict.fromkeys(["GLM-5-Next's layers", "DeepSeek-V4.1's layers"], (35,)),
    **dict.fromkeys(["a sliding window", "Ray"], (23, 35)),
}

# Families with layers or caches of their own, by the start of their `model_type`.
_FAMILIES = {
    "deepseek_v41": "DeepSeek-V4.1's layers",
    "deepseek_v4": "DeepSeek-V4's attention",
    "glm5_next": "GLM-5-Next's layers",
    "kimi_k3": "Kimi-K3's layers",
    "qwen4": "Qwen4's layers",
    "minimax_m3": "MiniMax-M3's layers",
    "hy_v4": "Hy4's layers",
    "step": "Step's layers",
}
# Switches of the host and the plugin, by their key in --additional-config, at any depth.
_SWITCHES = {
    "enable_flashcomm1": "FlashComm1",
    "lmhead_tensor_parallel_size": "LM-head TP",
    "recompute_scheduler_enable": "recompute scheduler",
    "enable_balance_scheduling": "balance scheduler",
    "enable_shared_expert_dp": "shared-expert DP",
    "enable_fused_mc2": "fused MC2",
    "enable_mlapo": "MLAPO",
    "enable_dsa_cp": "sparse-attention CP",
    "sharded_sampling": "sharded sampling",
    "lookup_drafts": "looked-up drafts",
}
_VARIABLES = {
    "VLLM_ASCEND_ENABLE_FLASHCOMM1": "FlashComm1",
    "VLLM_ASCEND_BALANCE_SCHEDULING": "balance scheduler",
    "VLLM_ASCEND_ENABLE_FUSED_MC2": "fused MC2",
    "VLLM_ASCEND_ENABLE_MLAPO": "MLAPO",
}


def run_on_this_release() -> set[str]:
    return {feature for feature, minors in _RUN_ON.items() if host_series()[1] in minors}


def tested_and_untried(config: Any) -> tuple[list[str], list[str]]:
    features, run = _features_of(config), run_on_this_release()
    if builds := development_builds():
        return [], [*(f"the development build {build}" for build in builds), *features]
    return [f for f in features if f in run], [f for f in features if f not in run]


def unknown_cache(config: Any) -> str | None:
    """Returns what gives the KV cache a layout that no test has met. Nothing wipes such a cache."""
    if quantised := _quantised_cache(config):
        return quantised
    attention = _attention(config.model_config)
    # Each adapter's hosts lay out a family's caches in their own way.
    series = _V2_SUITE if traits.V2_RUNNER.holds() else _V1_SUITE
    is_known = any(minor in series for minor in _RUN_ON.get(attention, ()))
    return None if is_known else attention


def not_guarded(config: Any) -> list[str]:
    """Returns where NaN can outlive its request, and then fail another."""
    cache = unknown_cache(config)
    return [*([f"the blocks of {cache}"] if cache else []), *unguarded_connectors(config)]


def _features_of(config: Any) -> list[str]:
    model, parallel, graphs = config.model_config, config.parallel_config, config.compilation_config
    transfer, speculative = config.kv_transfer_config, config.speculative_config
    present = {
        "piecewise graphs": graphs.cudagraph_mode.has_piecewise_cudagraphs(),
        "full-decode graphs": graphs.cudagraph_mode.has_full_cudagraphs(),
        "tensor parallelism": parallel.tensor_parallel_size > 1,
        "expert parallelism": parallel.enable_expert_parallel,
        "data parallelism": parallel.data_parallel_size > 1,
        "pipeline parallelism": parallel.pipeline_parallel_size > 1,
        "prefill context parallelism": parallel.prefill_context_parallel_size > 1,
        "decode context parallelism": parallel.decode_context_parallel_size > 1,
        "several nodes": parallel.nnodes > 1
        or parallel.data_parallel_size_local < parallel.data_parallel_size,
        "external DP": parallel.data_parallel_external_lb,
        "Ray": "ray" in (parallel.distributed_executor_backend, parallel.data_parallel_backend),
        "disaggregation": transfer is not None,
        **{f"the connector {name}": True for name in connectors_of(config)},
        "images": model.is_multimodal_model and not model.multimodal_config.language_model_only,
        "sharded sampling": getattr(parallel, "enable_batch_sharded_sampling", False),
        "LoRA": config.lora_config is not None,
        "sleep mode": model.enable_sleep_mode,
        "prefix caching on a hybrid": model.is_hybrid and config.cache_config.enable_prefix_caching,
        "external_launcher": parallel.distributed_executor_backend == "external_launcher",
        "adaptive verification": getattr(speculative, "enable_adaptive_verification", False),
        "a sliding window": _attention(model) == "GQA" and model.get_sliding_window() is not None,
        "Engram": bool(getattr(model.hf_text_config, "engram_layer_ids", None)),
    }
    found = [_attention(model), *_weights(config), *filter(None, [_quantised_cache(config)])]
    if speculative is not None:
        found.append(f"{speculative.method} drafts")
    found += [name for name, is_on in present.items() if is_on]
    found += [name for key, name in _VARIABLES.items() if os.environ.get(key, "0") != "0"]
    return list(
        dict.fromkeys(
            [*found, *_switched_on({**config.additional_config, **given_options(config)})]
        )
    )


def _attention(model: Any) -> str:
    text = model.hf_text_config
    for start, family in _FAMILIES.items():
        if model.hf_config.model_type.startswith(start):
            return family
    if hasattr(text, "index_topk"):
        return "sparse attention"
    if model.is_hybrid:
        return "hybrid GDN" if hasattr(text, "linear_num_key_heads") else "a hybrid without GDN"
    return "MLA" if model.use_mla else "GQA"


def _quantised_cache(config: Any) -> str | None:
    dtype = config.cache_config.cache_dtype
    return None if dtype in ("auto", "bfloat16", "float16") else f"a KV cache in {dtype}"


def _weights(config: Any) -> list[str]:
    """Returns the quantisation schemes of the weights. ModelSlim names one for each tensor."""
    if not (method := config.model_config.quantization):
        return []
    described = getattr(config.quant_config, "quant_description", None) or {}
    schemes = {kind for name, kind in described.items() if name.endswith(".weight")} - {"FLOAT"}
    return [f"{scheme} weights" for scheme in sorted(schemes) or [method]]


def _switched_on(settings: dict[str, Any]) -> Iterator[str]:
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from _switched_on(value)
        elif value and key in _SWITCHES:
            yield _SWITCHES[key]
