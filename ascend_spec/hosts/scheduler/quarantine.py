"""Keeps KV blocks that may hold NaN from other requests, until the workers have zeroed them.

Attention reads whole blocks, and its mask may not stop a NaN. A step's report comes late: the
request may have left by then. So its blocks are watched until the last report on it is in.
"""

import itertools
import weakref
from collections import deque
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import KVCacheBlock
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request, RequestStatus

from ascend_spec.hosts.messages import configure_step, step_config_of
from ascend_spec.hosts.patching import Stock, Wrapper, override

Blocks = dict[int, KVCacheBlock]  # By id.


@dataclass
class FinishedRequestBlocks:
    """Holds the blocks of a request that has ended or been preempted, until its last report."""

    request_id: str
    blocks: Blocks
    is_held: bool  # If not, a block is zeroed when it goes to another request.
    cleared_by: int  # The step whose output brings the last report on it.

    def let_go(self, pool: BlockPool) -> None:
        self.is_held = False
        pool.free_blocks([*reversed(self.blocks.values())])  # In the host's order.


class Quarantine(Wrapper):
    HOST = KVCacheManager

    def __init__(self, manager: KVCacheManager, device_has_nan: bool) -> None:
        super().__init__(manager)
        pool: BlockPool = manager.block_pool
        self._pool, self._device_has_nan = pool, device_has_nan
        self._watched: list[FinishedRequestBlocks] = []
        self._tainted: Blocks = {}  # Held, until no request uses them and they are zeroed.
        self._being_wiped: Blocks = {}
        self._to_wipe: list[int] = []
        # By request, the blocks that a connector fills, until a step runs on them.
        self._received: dict[str, list[KVCacheBlock]] = {}
        # The requests of the steps under way, and of the one before: its drafter reports later.
        self._unreported: deque[Collection[str]] = deque()
        self._num_steps = self._num_finished = 0
        self._clean_after = 0  # Until this step has finished, a free block may need zeroing.

    def watch(self, request_id: str, hold: bool) -> None:
        """Notes the blocks of a request that leaves. Call it before the host frees them."""
        # A sender may have met NaN, and no step has shown whether it did.
        self._hold_for_a_wipe(self._received.pop(request_id, ()))
        if self._device_has_nan and any(request_id in step for step in self._unreported):
            blocks = {b.block_id: b for b in self._blocks_of(request_id) if self._is_on_device(b)}
            if hold:
                self._pool.touch([*blocks.values()])
            else:
                self._clean_after = self._num_steps + 1
            self._watched.append(
                FinishedRequestBlocks(request_id, blocks, hold, self._num_steps + 1)
            )

    def taint(self, request_id: str) -> None:
        """Evicts the blocks of a request that met NaN, and holds them for a wipe."""
        left = (each.blocks for each in self._watched if each.request_id == request_id)
        self._hold_for_a_wipe(itertools.chain(self._blocks_of(request_id), *map(dict.values, left)))

    def _hold_for_a_wipe(self, blocks: Iterable[KVCacheBlock]) -> None:
        for block in blocks:
            self._pool_of(block).evict_blocks({block.block_id})
            is_held = block.block_id in self._tainted or block.block_id in self._being_wiped
            if self._is_on_device(block) and not is_held:
                self._pool.touch([block])
                self._tainted[block.block_id] = block

    def before_step(self, step: SchedulerOutput, is_awake: bool) -> None:
        """Orders the wipe, unless the cache may be asleep."""
        self._num_steps += 1
        self._unreported.append(step.num_scheduled_tokens)
        for request_id in self._received.keys() & step.num_scheduled_tokens:
            del self._received[request_id]
        if is_awake or step.num_scheduled_tokens:
            self._wipe_unused()
            if self._to_wipe:
                configure_step(step, blocks_to_wipe=self._to_wipe)
                self._to_wipe = []

    def after_step(self, step: SchedulerOutput) -> None:
        """Frees what this step has zeroed or cleared. Call it after `taint`."""
        while self._unreported[0] is not step.num_scheduled_tokens:
            self._unreported.popleft()
        number = self._num_finished = self._num_steps - len(self._unreported) + 1
        self._let_go(each for each in self._watched if each.cleared_by <= number)
        self._watched = [each for each in self._watched if each.cleared_by > number]
        if wiped := step_config_of(step).blocks_to_wipe:
            held = self._being_wiped
            self._pool.free_blocks([held.pop(block_id) for block_id in wiped if block_id in held])

    @override
    def allocate_slots(self, stock: Stock, request: Request, *args: Any, **kwargs: Any) -> Any:
        receives = self._device_has_nan and kwargs.get("num_external_computed_tokens")
        if receives and self._num_finished < self._clean_after:
            return None  # A connector may receive KV into a block ahead of its zeroing.
        new = stock(request, *args, **kwargs)
        if receives and new is not None:  # The host's result may leave out the receiving blocks.
            own = (block for block in self._blocks_of(request.request_id) if block.ref_cnt == 1)
            self._received[request.request_id] = [*own]
        if not self._watched:
            return new
        if new is None and request.status == RequestStatus.RUNNING and self._let_go(self._watched):
            self._clean_after = self._num_steps + 1
            new = stock(request, *args, **kwargs)  # Waiting for a report is not worth a preemption.
        for block in itertools.chain(*new.blocks) if new else ():
            taken = [each.blocks.pop(block.block_id, None) for each in self._watched]
            if any(taken):
                self._to_wipe.append(block.block_id)
        return new

    @override
    def free(self, stock: Stock, request: Request) -> None:
        """Also watches a request that one of vllm-ascend's schedulers evicts by itself."""
        latest = [(each.request_id, each.cleared_by) for each in self._watched[-1:]]
        if (request.request_id, self._num_steps + 1) not in latest:
            self.watch(request.request_id, hold=False)
        stock(request)

    @override
    def reset_prefix_cache(self, stock: Stock, *args: Any, **kwargs: Any) -> bool:
        """Frees the held blocks, as the host demands. The next step zeroes before it computes."""
        self._clean_after = self._num_steps + 1
        self._let_go(self._watched)
        self._wipe_unused()
        self._pool.free_blocks([*self._being_wiped.values()])
        self._being_wiped.clear()
        return stock(*args, **kwargs)

    def _wipe_unused(self) -> None:
        for block_id in [i for i, block in self._tainted.items() if block.ref_cnt == 1]:
            self._pool.evict_blocks({block_id})  # Its request may have filled it since.
            self._being_wiped[block_id] = self._tainted.pop(block_id)
            self._to_wipe.append(block_id)

    def _let_go(self, watched: Iterable[FinishedRequestBlocks]) -> bool:
        """Frees the blocks that are held for these, and returns whether there were any."""
        held = [each for each in watched if each.is_held]
        for each in held:
            each.let_go(self._pool)
        return bool(held)

    def _blocks_of(self, request_id: str) -> list[KVCacheBlock]:
        blocks: Iterable[KVCacheBlock] = itertools.chain(*self.host.get_blocks(request_id).blocks)
        return [block for block in blocks if not block.is_null]

    def _is_on_device(self, block: KVCacheBlock) -> bool:
        return self._pool_of(block) is self._pool

    def _pool_of(self, block: KVCacheBlock) -> BlockPool:
        """Returns the block's pool. It may name one in CPU memory, with ids of its own."""
        named = getattr(block, "pool", None)
        return (named() if isinstance(named, weakref.ref) else named) or self._pool
