"""Keeps the KV blocks of a request that failed on NaN taken, until the workers have zeroed them.

Were a block free, a connector could receive another request's KV into it ahead of the zeroing.
"""

import itertools
import weakref

from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import KVCacheBlock
from vllm.v1.core.sched.output import SchedulerOutput

from ascend_spec.hosts.messages import configure_step, step_config_of


class Quarantine:
    def __init__(self, manager: KVCacheManager) -> None:
        pool: BlockPool = manager.block_pool
        self._manager, self._pool = manager, pool
        self._held: dict[int, KVCacheBlock] = {}
        self._to_wipe: list[int] = []

    def take_blocks_of(self, request_id: str) -> None:
        """Evicts the request's blocks, and holds its own. Call it before the host frees them."""
        block: KVCacheBlock
        for block in itertools.chain(*self._manager.get_blocks(request_id).blocks):
            if block.is_null:
                continue
            # A block that names its pool may be of one in host memory, whose ids mean other blocks.
            named = getattr(block, "pool", None)
            pool = (named() if isinstance(named, weakref.ref) else named) or self._pool
            pool.evict_blocks({block.block_id})
            if pool is self._pool and block.ref_cnt == 1:
                self._pool.touch([block])
                self._held[block.block_id] = block
                self._to_wipe.append(block.block_id)

    def order_wipe(self, step: SchedulerOutput) -> None:
        if self._to_wipe:
            configure_step(step, blocks_to_wipe=self._to_wipe)
            self._to_wipe = []

    def release_wiped_by(self, step: SchedulerOutput) -> None:
        if wiped := step_config_of(step).blocks_to_wipe:
            self._pool.free_blocks([self._held.pop(i) for i in wiped if i in self._held])

    def release_all(self) -> None:
        """Frees the held blocks at once. The next step still zeroes them before it computes."""
        self._pool.free_blocks([*self._held.values()])
        self._held.clear()
