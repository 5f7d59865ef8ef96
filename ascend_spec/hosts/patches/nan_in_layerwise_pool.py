"""Keeps the KV of a step that met NaN out of a KV pool that is written layer by layer.

MemCache would publish a block with its last layer, before the step has logits. Here it does so when
the host waits for those writes, at the start of the next step. That wait then lasts until the
drafter has finished too.
"""

import threading
from collections.abc import Sequence
from typing import Any

from vllm_ascend.distributed.kv_transfer.kv_pool.ascend_store.backend.memcache_backend import (
    MemcacheBackend,
)
from vllm_ascend.distributed.kv_transfer.kv_pool.ascend_store.layerwise.pool_worker import (
    LayerwiseKVPoolWorker,
)

from ascend_spec.hosts.log import logger
from ascend_spec.hosts.patching import Stock, override, set_existing_attrs
from ascend_spec.hosts.worker.state import WorkerWrapper

_WRITTEN = 0


class PublishesNoNan(WorkerWrapper):
    HOST = LayerwiseKVPoolWorker

    def fits(self) -> bool:
        """Leaves out shared buffers, with which the step's other requests need their blocks."""
        is_memcache = isinstance(self.host.m_store, MemcacheBackend)
        return self.state.plan.guards_nan and is_memcache and not self.host.layerwise_offload

    def attach(self) -> None:
        self._held: dict[str, int] = {}  # The result of each key's write.
        self._finish = self.host.m_store.batch_write_finish
        set_existing_attrs(self.host.m_store, batch_write_finish=self._hold)
        super().attach()

    def _hold(self, keys: Sequence[str], results: Sequence[int]) -> Any:
        if threading.current_thread() is not self.host.kv_send_thread:
            return self._finish(keys, results)  # DSpark's own cache reads its objects at once.
        self._held.update(zip(keys, results, strict=True))
        return [_WRITTEN] * len(keys)

    @override
    def wait_for_previous_save(self, stock: Stock) -> None:
        """Leaves the objects of a step with NaN unfinished, as the host does after a failure.

        To report them as failed would also remove those that another engine has published.
        """
        stock()
        held, self._held = self._held, {}
        if held and not self.state.reporter.met_nan():
            answers = self._finish([*held], [*held.values()])
            if answers is None or any(answers):  # As on the stock host, this costs only hits.
                logger.error("ascend_spec: MemCache did not finish all of %d writes.", len(held))
