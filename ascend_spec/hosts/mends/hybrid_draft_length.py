"""Under the host's own draft length by batch size, a hybrid model gives wrong logits, silently.

Its kernel finds a state by flat token index, in a table that is K + 1 wide, so a shorter draft
reads another request's. The option is dropped, as vLLM drops it under data parallelism.
"""

from vllm.config import VllmConfig

from ascend_spec.hosts import traits
from ascend_spec.hosts.patching import write


def fix_a_hybrids_length(vllm_config: VllmConfig) -> str | None:
    """Returns a warning if it did."""
    if not (vllm_config.model_config.is_hybrid and host_varies_length(vllm_config)):
        return None
    write(vllm_config.speculative_config, num_speculative_tokens_per_batch_size=None)
    return (
        "num_speculative_tokens_per_batch_size is ignored: on a hybrid model a shorter draft would "
        "read another request's state."
    )


def host_varies_length(vllm_config: VllmConfig) -> bool:
    speculative = vllm_config.speculative_config
    has_option = speculative is not None and traits.HAS_LENGTH_BY_BATCH_SIZE.holds()
    return has_option and speculative.num_speculative_tokens_per_batch_size is not None
