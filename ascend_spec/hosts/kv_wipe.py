"""Zeroes the KV blocks of a request that failed on NaN, before another can reuse them.

Attention reads whole blocks, and a mask does not stop NaN.
"""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_utils import KVCacheBlock
from vllm.v1.core.sched.output import SchedulerOutput

from ascend_spec.batch import upload
from ascend_spec.hosts.channel import add_orders, orders_in
from ascend_spec.hosts.device import synchronize
from ascend_spec.hosts.patching import Mixin, override


class Quarantine:
    """The scheduler's side. A block stays taken until it is zeroed.

    Were it free, a connector could receive another request's KV into it ahead of the zeroing.
    """

    def __init__(self, pool: BlockPool) -> None:
        self._pool = pool
        self._held: dict[int, KVCacheBlock] = {}
        self._to_order: list[int] = []

    def take(self, groups: Sequence[Sequence[KVCacheBlock]]) -> None:
        """Call it before the host frees the request."""
        block: KVCacheBlock
        for block in itertools.chain(*groups):
            if block.is_null:
                continue
            # A block that names its pool may be of one in host memory, whose ids mean other blocks.
            named = getattr(block, "pool", None)
            pool = (named() if isinstance(named, weakref.ref) else named) or self._pool
            pool.evict_blocks({block.block_id})
            if pool is self._pool and block.ref_cnt == 1:
                self._pool.touch([block])
                self._held[block.block_id] = block
                self._to_order.append(block.block_id)

    def order_wipe(self, step: SchedulerOutput) -> None:
        if self._to_order:
            add_orders(step, blocks_to_wipe=self._to_order)
            self._to_order = []

    def release_wiped_by(self, step: SchedulerOutput) -> None:
        if wiped := orders_in(step).blocks_to_wipe:
            self._pool.free_blocks([self._held.pop(i) for i in wiped if i in self._held])

    def release_all(self) -> None:
        """The next step still zeroes them before it computes."""
        self._pool.free_blocks([*self._held.values()])
        self._held.clear()


class WipingRunner(Mixin):
    @override
    def execute_model(self, scheduler_output: SchedulerOutput, *args: Any, **kwargs: Any) -> Any:
        if block_ids := orders_in(scheduler_output).blocks_to_wipe:
            # The runner's list lacks a layer that shares its index with another, as MTP's may.
            layers = self.vllm_config.compilation_config.static_forward_context.values()
            caches = [self.kv_caches, [getattr(layer, "kv_cache", ()) for layer in layers]]
            wipe(tree_leaves(caches), block_ids, self.kv_cache_config.num_blocks, self.device)
            synchronize()  # The scheduler frees the blocks once this step has returned.
        return super().execute_model(scheduler_output, *args, **kwargs)


@torch.inference_mode()
def wipe(
    caches: Sequence[object], block_ids: Sequence[int], num_blocks: int, device: torch.device
) -> None:
    """A cache counts blocks in its first or second dimension, possibly in smaller pieces."""
    distinct = {
        (cache.data_ptr(), cache.shape, cache.stride()): cache
        for cache in caches
        if isinstance(cache, Tensor) and cache.device.type == device.type and cache.numel()
    }
    ids = np.unique(block_ids)
    index, runs = upload(ids, device), np.split(ids, np.flatnonzero(np.diff(ids) > 1) + 1)
    for cache in distinct.values():
        for part in cache.unbind() if len(cache) % num_blocks and len(cache) == 2 else [cache]:
            if len(part) % num_blocks:
                continue  # It is indexed by something else.
            blocks = part.unflatten(0, (num_blocks, -1))
            if blocks.is_contiguous():
                as_bytes = blocks.view(torch.int8)  # Not every dtype can be indexed on a device.
                as_bytes[index] = as_bytes.new_zeros(())
            else:  # An indexed store would copy the whole view out and back, over newer KV.
                for run in runs:
                    blocks[run[0] : run[-1] + 1].zero_()
