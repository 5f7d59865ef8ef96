"""Lists the tensors of a runner's KV cache that hold requests' data, and so may be zeroed."""

from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves


def caches_to_wipe(runner: Any) -> list[Tensor]:
    """Leaves out the pages that only look like KV: constant scales, and an offloader's buffers."""
    layers = runner.vllm_config.compilation_config.static_forward_context
    kept = [
        layer.kv_cache[index]
        for layer in layers.values()
        for index in getattr(layer, "static_kv_cache_components", ())
    ]
    kept += [pages for _, pages, _ in getattr(runner, "_c8_mxfp_v_scale_caches", ())]  # On 0.30.
    offloader = getattr(runner, "sparse_kv_offload_manager", None)
    for name, index in getattr(offloader, "get_topk_cache_components", tuple)():
        kept += layers[name].kv_cache[index : index + 1]
    # The runner's list lacks a layer that shares its index with another, as MTP's may.
    caches = [runner.kv_caches, [getattr(layer, "kv_cache", ()) for layer in layers.values()]]
    addresses = {part.data_ptr() for part in kept if isinstance(part, Tensor)}
    tensors = (cache for cache in tree_leaves(caches) if isinstance(cache, Tensor))
    return [cache for cache in tensors if cache.data_ptr() not in addresses]
