"""Lists the features of an engine's config, and which of them are tested on each release."""

from collections.abc import Iterator
from typing import Any

from ascend_spec.hosts.attach.releases import host_series

_EVERYWHERE = {
    *("GQA", "MLA", "mtp drafts", "eagle3 drafts", "draft_model drafts", "ngram drafts"),
    *("full-decode graphs", "tensor parallelism", "expert parallelism"),
}
_IN_EVERY_SUITE = {
    *_EVERYWHERE,
    *("hybrid GDN", "piecewise graphs", "data parallelism"),
    *("disaggregation", "recompute scheduler", "sharded sampling", "sleep mode"),
    *("prefix caching on a hybrid", "external_launcher", "dflash drafts"),
}
_IN_THE_V1_SUITE = {
    *_IN_EVERY_SUITE,
    *("sparse attention", "eagle drafts"),
    *("W8A8_DYNAMIC weights", "W4A8_DYNAMIC weights"),
    *("FlashComm1", "LM-head TP", "several nodes", "external DP"),
    *("balance scheduler", "LoRA"),
}
_RUN = {
    (0, 23): _IN_THE_V1_SUITE,
    **dict.fromkeys([(0, 26), (0, 30)], _IN_THE_V1_SUITE | {"dspark drafts"}),
    (0, 35): _IN_EVERY_SUITE | {"dspark drafts", "adaptive verification", "external DP"},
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
}
_VARIABLES = {
    "VLLM_ASCEND_ENABLE_FLASHCOMM1": "FlashComm1",
    "VLLM_ASCEND_BALANCE_SCHEDULING": "balance scheduler",
    "VLLM_ASCEND_ENABLE_FUSED_MC2": "fused MC2",
    "VLLM_ASCEND_ENABLE_MLAPO": "MLAPO",
}


def run_on_this_release() -> set[str]:
    return _RUN.get(host_series(), {*_EVERYWHERE, "FlashComm1"})


def features_of(config: Any, variables: dict[str, str]) -> list[str]:
    from ascend_spec.hosts.attach.storage import given_options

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
        f"the connector {transfer and transfer.kv_connector}": transfer is not None,
        "images and video": model.is_multimodal_model
        and not model.multimodal_config.language_model_only,
        "sharded sampling": getattr(parallel, "enable_batch_sharded_sampling", False),
        "LoRA": config.lora_config is not None,
        "sleep mode": model.enable_sleep_mode,
        "prefix caching on a hybrid": model.is_hybrid and config.cache_config.enable_prefix_caching,
        "external_launcher": parallel.distributed_executor_backend == "external_launcher",
        "adaptive verification": getattr(speculative, "enable_adaptive_verification", False),
    }
    found = [_attention(model), *_weights(config)]
    if speculative is not None:
        found.append(f"{speculative.method} drafts")
    found += [name for name, is_on in present.items() if is_on]
    found += [name for key, name in _VARIABLES.items() if variables.get(key, "0") != "0"]
    return list(
        dict.fromkeys(
            [*found, *_switched_on({**config.additional_config, **given_options(config)})]
        )
    )


def _attention(model: Any) -> str:
    text = model.hf_text_config
    if hasattr(text, "compress_ratios"):
        return "DeepSeek-V4's attention"
    if hasattr(text, "index_topk"):
        return "sparse attention"
    if model.is_hybrid:
        return "hybrid GDN" if hasattr(text, "linear_num_key_heads") else "a hybrid without GDN"
    return "MLA" if model.use_mla else "GQA"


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
