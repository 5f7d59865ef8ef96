"""Adds the plugin's own graphs once the host has all that it needs, the most useful first."""

from functools import partial
from typing import Any

from vllm.compilation.monitor import set_cudagraph_capturing_enabled
from vllm_ascend.worker.model_runner_v1 import NPUModelRunner, graph_capture

from ascend_spec.hosts.patching import Stock, Wrapper, override
from ascend_spec.hosts.v1.length_graphs import LengthGraphs
from ascend_spec.hosts.v1.proposer import SpecProposer
from ascend_spec.hosts.worker.device import free_memory
from ascend_spec.hosts.worker.optional_graphs import try_capture


class OptionalGraphs(Wrapper):
    HOST = NPUModelRunner

    def __init__(
        self, runner: Any, proposer: SpecProposer | None, by_length: LengthGraphs | None
    ) -> None:
        super().__init__(runner)
        self._proposer, self._by_length = proposer, by_length

    def release(self) -> None:
        if self._proposer is not None:
            self._proposer.argmax_graphs.clear()
        if self._by_length is not None:
            self._by_length.release()

    @override
    def capture_model(self, stock: Stock) -> int:
        """Returns the bytes of all graphs. The host also calls it on waking."""
        required: int = stock()
        if not self.host.compilation_config.cudagraph_mode.has_full_cudagraphs():
            return required
        free = free_memory()
        set_cudagraph_capturing_enabled(True)
        with graph_capture(self.host.device):
            if self._by_length is not None:
                self._by_length.capture(self._try)
            if self._proposer is not None:
                graphs = self._proposer.argmax_graphs
                if not self._try(partial(graphs.capture, self.host, self._set), "greedy batches"):
                    graphs.clear()
                self._set(self.host.num_spec_tokens)
        set_cudagraph_capturing_enabled(False)
        return required + max(free - free_memory(), 0)

    def _set(self, draft_len: int) -> None:
        if self._by_length is not None:
            self._by_length.verify_at(draft_len)
            self._by_length.draft(draft_len)

    def _try(self, capture: Stock, what: str) -> bool:
        runs = [(self.host, "_dummy_run")]
        if self._proposer is not None:
            runs.append((self._proposer, "dummy_run"))
        return try_capture(capture, runs, self.host.vllm_config, what)
