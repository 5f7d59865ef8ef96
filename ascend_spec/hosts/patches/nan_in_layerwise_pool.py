"""Keeps the KV of a step that met NaN out of a KV pool that is written layer by layer.

The store would publish a block with its last layer, before the step has logits. Here it does so at
the start of the next step, which then waits until the drafter has finished too.
"""

import threading
from collections.abc import Sequence
from typing import Any

from vllm_ascend.distributed.kv_transfer.kv_pool.ascend_store.ascend_store_connector import (
    AscendStoreConnector,
)

from ascend_spec.hosts import traits
from ascend_spec.hosts.log import logger
from ascend_spec.hosts.patching import Stock, override, set_existing_attrs
from ascend_spec.hosts.planning.connectors import publishes_layerwise_apart
from ascend_spec.hosts.worker.state import WorkerWrapper

_WRITTEN, _FAILED = 0, -1


class PublishesNoNan(WorkerWrapper):
    HOST = AscendStoreConnector

    def fits(self) -> bool:
        """Leaves out shared buffers, with which the step's other requests need their blocks."""
        pool = self.host.connector_worker
        saves = pool.use_layerwise and pool.kv_send_thread is not None
        shares_buffers = getattr(pool, "layerwise_offload", False)
        can_hold = saves and publishes_layerwise_apart(pool.backend_name) and not shares_buffers
        return self.state.plan.guards_nan and can_hold

    def attach(self) -> None:
        pool = self.host.connector_worker
        self._writes = (_MemCacheWrites if pool.backend_name == "memcache" else _Sessions)(pool)
        super().attach()

    @override
    def bind_connector_metadata(self, stock: Stock, connector_metadata: Any) -> None:
        if traits.MAY_SAVE_LAYERS_AFTER_THE_STEP.holds():
            _wait_until_idle(self.host.connector_worker.kv_send_thread)
        if self._writes.held:
            self._writes.settle(has_nan=self.state.reporter.met_nan())
        stock(connector_metadata)


def _wait_until_idle(sender: Any) -> None:
    """`join` would hang on a sender that has failed."""
    queue = sender.request_queue
    with queue.all_tasks_done:
        while not queue.all_tasks_done.wait_for(lambda: not queue.unfinished_tasks, timeout=1):
            sender.raise_if_failed()


class _MemCacheWrites:
    def __init__(self, pool: Any) -> None:
        self.held: dict[str, int] = {}  # The result of each key's write.
        self._pool, self._finish = pool, pool.m_store.batch_write_finish
        set_existing_attrs(pool.m_store, batch_write_finish=self._hold)

    def _hold(self, keys: Sequence[str], results: Sequence[int]) -> Any:
        if threading.current_thread() is not self._pool.kv_send_thread:
            return self._finish(keys, results)  # DSpark's own cache reads its objects at once.
        self.held.update(zip(keys, results, strict=True))
        return [_WRITTEN] * len(keys)

    def settle(self, has_nan: bool) -> None:
        """Treats NaN as the host treats a failed write.

        0.35 leaves such objects unfinished, since to report a failure also removes an object that
        another engine has published.
        """
        held, self.held = self.held, {}
        if not has_nan:
            answers = self._finish([*held], [*held.values()])
            if answers is None or any(answers):  # That costs only hits.
                logger.error("ascend_spec: MemCache did not finish all of %d writes.", len(held))
        elif traits.V1_RUNNER.holds():
            self._finish([*held], [_FAILED] * len(held))
            for key in held:  # The host would never write them again.
                self._pool._allocated_gvas.pop(key, None)


class _Sessions:
    """Mooncake's writes. A request's later chunks load the keys that the tracker has heard of."""

    def __init__(self, pool: Any) -> None:
        self.held: list[str] = []
        self._sender, tracker = pool.kv_send_thread, pool.kv_send_thread._session_tracker
        self._commit, self._track = pool.m_store.batch_commit, tracker.commit_put_keys
        set_existing_attrs(pool.m_store, batch_commit=lambda keys: [_WRITTEN] * len(keys))
        set_existing_attrs(tracker, commit_put_keys=self.held.extend)

    def settle(self, has_nan: bool) -> None:
        keys = [*dict.fromkeys(self.held)]
        self.held.clear()
        answers = [_FAILED] * len(keys) if has_nan else self._commit(keys)
        results = dict(zip(keys, answers, strict=True))
        self._track([key for key in keys if results[key] == _WRITTEN])
        self._sender._revoke_range_keys([key for key in keys if results[key] != _WRITTEN])
