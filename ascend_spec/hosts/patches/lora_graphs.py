"""Captures one full graph of each size under LoRA, and not one with and one without adapters.

The host keeps the attention tasks of both in one list. It then updates one graph and replays the
other, which waits for good.
"""

from vllm.config import VllmConfig

from ascend_spec.hosts import traits
from ascend_spec.hosts.patching import set_existing_attrs


def is_needed(vllm_config: VllmConfig) -> bool:
    is_safe = traits.KEEPS_GQA_TASKS_IN_THEIR_GRAPH.holds() and not vllm_config.model_config.use_mla
    if is_safe or traits.KEEPS_LORA_GRAPH_TASKS_APART.holds():
        return False
    graphs = vllm_config.compilation_config
    has_both = graphs.cudagraph_specialize_lora and graphs.cudagraph_mode.has_full_cudagraphs()
    return bool(vllm_config.lora_config and has_both)


def apply(vllm_config: VllmConfig) -> str:
    set_existing_attrs(vllm_config.compilation_config, cudagraph_specialize_lora=False)
    return "cudagraph_specialize_lora is off, as this host would hang with it under full graphs."
