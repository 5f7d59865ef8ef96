"""Drops the host's draft length by batch size for a hybrid model, where it gives wrong logits.

The model's kernel finds a state by flat token index, in a table that is K + 1 wide, so a shorter
draft reads another request's. vLLM drops the option in the same way under data parallelism.
"""

from vllm.config import VllmConfig

from ascend_spec.hosts.attach.patching import write
from ascend_spec.hosts.attach.planning import host_varies_length


def is_needed(vllm_config: VllmConfig) -> bool:
    return host_varies_length(vllm_config) and vllm_config.model_config.is_hybrid


def apply(vllm_config: VllmConfig) -> str:
    write(vllm_config.speculative_config, num_speculative_tokens_per_batch_size=None)
    return (
        "num_speculative_tokens_per_batch_size is ignored: on a hybrid model a shorter draft would "
        "read another request's state."
    )
