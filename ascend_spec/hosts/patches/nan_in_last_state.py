"""Keeps a hybrid's last state out of the KV pool if its request met NaN.

The pool saves that state in a step after the request has ended, when no logits show the fault.
"""

from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.request import Request

from ascend_spec.hosts.patching import Stock, Wrapper, override


class OffersOnlyCachedStates(Wrapper):
    HOST = KVCacheManager

    @override
    def finalize_partial_tail_offloads(
        self, stock: Stock, request: Request
    ) -> list[tuple[int, int, int]]:
        """Offers none if the quarantine has evicted one from the prefix cache."""
        offers, blocks = stock(request), self.host.block_pool.blocks
        is_evicted = any(blocks[block_id].block_hash is None for _, block_id, _ in offers)
        return [] if is_evicted else offers
