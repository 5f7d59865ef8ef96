"""Zeroes the KV blocks of a request that failed on NaN, before another can reuse them."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves
from vllm.v1.core.sched.output import SchedulerOutput

from ascend_spec.hosts.channel import orders_in
from ascend_spec.hosts.patching import Mixin, override


class WipingRunner(Mixin):
    @override
    def execute_model(self, scheduler_output: SchedulerOutput, *args: Any, **kwargs: Any) -> Any:
        if block_ids := orders_in(scheduler_output).blocks_to_wipe:
            num_blocks = self.kv_cache_config.num_blocks
            for cache in tree_leaves(self.kv_caches):
                if isinstance(cache, Tensor):
                    _wipe(cache, block_ids, num_blocks)
        return super().execute_model(scheduler_output, *args, **kwargs)


def _wipe(cache: Tensor, block_ids: Sequence[int], num_blocks: int) -> None:
    """A cache counts blocks in its first or second dimension, possibly in smaller pieces."""
    for dim, size in enumerate(cache.shape[:2]):
        if size and size % num_blocks == 0:
            pieces = size // num_blocks
            for block_id in block_ids:
                cache.data.narrow(dim, block_id * pieces, pieces).zero_()
            return
