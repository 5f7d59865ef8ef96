"""Zeroes the KV blocks of a request that failed on NaN, before another can reuse them."""

from collections.abc import Sequence
from typing import Any

from torch.utils._pytree import tree_leaves
from vllm.config import VllmConfig

from ascend_spec.hosts.worker.device import synchronize
from ascend_spec.step.kv_wipe import wipe


def wipe_blocks(
    ids: Sequence[int], vllm_config: VllmConfig, kv_caches: Any, num_blocks: int, device: Any
) -> None:
    """Zeroes these blocks in every layer, and waits: the scheduler frees them after this step."""
    # The runner's list lacks a layer that shares its index with another, as MTP's may.
    layers = vllm_config.compilation_config.static_forward_context.values()
    caches = [kv_caches, [getattr(layer, "kv_cache", ()) for layer in layers]]
    wipe(tree_leaves(caches), ids, num_blocks, device)
    synchronize()
