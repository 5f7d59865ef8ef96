"""Lowers `max_num_seqs` to the requests whose queries fit in a block drafter's buffers.

The host sizes those by `max_num_batched_tokens`, and fails in a dummy run if they are too short.
A step could not verify the drafts of more requests anyway.
"""

from vllm.config import VllmConfig

from ascend_spec.hosts.patching import set_existing_attrs


def is_needed(vllm_config: VllmConfig) -> bool:
    speculative = vllm_config.speculative_config
    if speculative is None or speculative.method not in ("dflash", "dspark"):
        return False
    return 0 < _most_requests(vllm_config) < vllm_config.scheduler_config.max_num_seqs


def apply(vllm_config: VllmConfig) -> str:
    scheduler, fitting = vllm_config.scheduler_config, _most_requests(vllm_config)
    asked, rows = scheduler.max_num_seqs, vllm_config.num_speculative_tokens + 1
    set_existing_attrs(scheduler, max_num_seqs=fitting)
    return (
        f"max_num_seqs is lowered from {asked} to {fitting}, as the drafter takes {rows} tokens "
        f"for each request. Set --max-num-batched-tokens {asked * rows} to keep it."
    )


def _most_requests(vllm_config: VllmConfig) -> int:
    rows = vllm_config.num_speculative_tokens + 1
    return int(vllm_config.scheduler_config.max_num_batched_tokens // rows)
