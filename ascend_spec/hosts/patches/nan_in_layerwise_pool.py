"""Keeps the KV of a step that met NaN out of a KV pool that is written layer by layer.

MemCache would publish a block with its last layer, before the step has logits. Here it does so when
the host waits for those writes, at the start of the next step, so no wait is added.
"""

from collections.abc import Sequence

from vllm_ascend.distributed.kv_transfer.kv_pool.ascend_store.backend.memcache_backend import (
    MemcacheBackend,
)
from vllm_ascend.distributed.kv_transfer.kv_pool.ascend_store.layerwise.pool_worker import (
    LayerwiseKVPoolWorker,
)

from ascend_spec.hosts.log import logger
from ascend_spec.hosts.patching import Stock, override, set_existing_attrs
from ascend_spec.hosts.worker.state import WorkerWrapper

_WRITTEN, _FAILED = 0, -1  # MemCache removes an object whose write has failed.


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

    def _hold(self, keys: Sequence[str], results: Sequence[int]) -> list[int]:
        self._held.update(zip(keys, results, strict=True))
        return [_WRITTEN] * len(keys)

    @override
    def wait_for_previous_save(self, stock: Stock) -> None:
        stock()
        held, self._held = self._held, {}
        if not held:
            return
        results = [_FAILED] * len(held) if self.state.reporter.met_nan() else [*held.values()]
        answers = self._finish([*held], results)
        if answers is None or any(answers):  # As on the stock host, this costs only later hits.
            logger.error("ascend_spec: MemCache did not finish all of %d writes.", len(held))
