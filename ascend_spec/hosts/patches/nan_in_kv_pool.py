"""Keeps the KV of a step that met NaN out of the KV pool.

The pool saves a step's blocks before the scheduler hears of its faults, and never replaces a block.
Every later request with that prefix would load them, on any engine. The request's fault decides,
and not the blocks' values, as quantised layers can turn NaN into finite rubbish.
"""

from functools import partial
from typing import Any

from vllm_ascend.distributed.kv_transfer.kv_pool.ascend_store.pool_worker import KVPoolWorker

from ascend_spec.hosts import traits
from ascend_spec.hosts.patching import Stock, override, set_existing_attrs
from ascend_spec.hosts.worker.state import WorkerWrapper


class SavesNoNan(WorkerWrapper):
    HOST = KVPoolWorker

    def fits(self) -> bool:
        return self.state.plan.guards_nan

    def attach(self) -> None:
        super().attach()
        if traits.V2_RUNNER.holds() and self.host.shared_pool is not None:
            # With `store_tp_size` the connector saves by itself, and publishes at a step's end.
            finish = partial(self._finish_without_nan, self.host.m_store.batch_write_finish)
            set_existing_attrs(self.host.m_store, batch_write_finish=finish)

    def _finish_without_nan(self, finish: Stock, keys: list[str], results: list[int]) -> Any:
        """Leaves the objects of a step with NaN unfinished, as the host does after a failure."""
        return [0] * len(keys) if self.state.reporter.met_nan() else finish(keys, results)

    @override
    def wait_for_save(self, stock: Stock, connector_metadata: Any) -> None:
        """Waits for the device in a step that saves, as the host does before its next step."""
        saves = any(request.can_save for request in connector_metadata.requests)
        if not (saves and self.state.reporter.met_nan()):
            return stock(connector_metadata)
        # The saves run, but as if the store had refused them, so that the host frees their blocks.
        store, put = self.host.m_store, self.host.m_store.put
        set_existing_attrs(store, put=lambda *args, **kwargs: False)
        try:
            stock(connector_metadata)
            self.host.kv_send_thread.request_queue.join()
        finally:
            set_existing_attrs(store, put=put)
