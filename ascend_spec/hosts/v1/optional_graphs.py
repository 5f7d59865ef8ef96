"""Adds the plugin's own graphs once the host has all that it needs, the most useful first."""

from collections.abc import Callable, Hashable
from typing import Any

from vllm.compilation.monitor import set_cudagraph_capturing_enabled
from vllm_ascend.device_allocator.sleep_mem_optimized import AclGraphSleepWakeupManager
from vllm_ascend.worker.model_runner_v1 import NPUModelRunner, graph_capture

from ascend_spec.hosts.patching import Stock, Wrapper, override
from ascend_spec.hosts.v1.drafter_graphs import DrafterGraphs, FirstGraph
from ascend_spec.hosts.v1.length_graphs import LengthGraphs
from ascend_spec.hosts.v1.proposer import SpecProposer
from ascend_spec.hosts.worker.device import free_memory
from ascend_spec.hosts.worker.optional_graphs import try_capture
from ascend_spec.hosts.worker.second_graphs import (
    ARGMAX,
    may_capture_without_the_draw,
    num_sizes_with_fewer_passes,
    sizes_with_a_second_graph,
    version_for,
)
from ascend_spec.hosts.worker.state import SpecState, WorkerWrapper
from ascend_spec.policy.schedule import Shape


class OptionalGraphs(WorkerWrapper):
    HOST = NPUModelRunner

    def __init__(
        self,
        runner: Any,
        state: SpecState,
        proposer: SpecProposer | None,
        by_length: LengthGraphs | None,
    ) -> None:
        super().__init__(runner, state)
        self._proposer, self._by_length = proposer, by_length
        self._graphs = DrafterGraphs() if proposer is None else proposer.second_graphs

    def release(self) -> None:
        self._graphs.free()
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
                self._capture_the_drafter_again(self._graphs.take_first_graphs())
            if self._by_length is not None:
                self._by_length.end_step()
        set_cudagraph_capturing_enabled(False)
        return required + max(free - free_memory(), 0)

    def _capture_the_drafter_again(self, graphs: list[FirstGraph]) -> None:
        plan, config = self.state.plan, self.host.vllm_config
        has_argmax = bool(graphs) and may_capture_without_the_draw(self.state, config)
        for_argmax = [
            (graph, plan.shape_of(graph.length))
            for graph in graphs
            if has_argmax
            and graph.batch.num_tokens
            in sizes_with_a_second_graph(
                (other.batch.num_tokens for other in graphs if other.length == graph.length), config
            )
        ]
        if not self._capture(ARGMAX, for_argmax, True, "greedy batches"):
            return
        kinds = (False, True) if for_argmax else (False,)
        count = num_sizes_with_fewer_passes(len(plan.further_shapes) * len(kinds), config)
        for is_argmax in kinds:
            for passes in sorted({shape.passes for shape in plan.further_shapes}):
                wanted = [
                    (graph, shape)
                    for shape in plan.further_shapes
                    if shape.passes == passes
                    for graph in [each for each in graphs if each.length == shape.length][:count]
                ]
                name = version_for(passes, is_argmax)
                if not self._capture(name, wanted, is_argmax, "fewer passes of the drafter"):
                    return

    def _capture(
        self, name: Hashable, wanted: list[tuple[FirstGraph, Shape]], is_argmax: bool, what: str
    ) -> bool:
        def capture() -> None:
            for graph, shape in wanted:
                if self._by_length is not None:
                    self._by_length.verify_at(shape.length)
                    self._by_length.draft(shape)
                self._graphs.capture_again(name, graph, is_argmax, self.host)

        if not wanted:  # A rank that lacks the plugin would not join the others in trying.
            return True
        if not (is_captured := self._try(capture, what)):
            self._graphs.free(name)
        return is_captured

    def _try(self, capture: Stock, what: str) -> bool:
        runs = [(self.host, "_dummy_run")]
        if self._proposer is not None:
            runs.append((self._proposer, "dummy_run"))
        return try_capture(capture, runs, self.host.vllm_config, what)


class ReleasedForSleep(Wrapper):
    """Frees the optional graphs, which the host does not know of, when it frees its own."""

    HOST = AclGraphSleepWakeupManager

    def __init__(self, host: Any, release: Callable[[], None]) -> None:
        super().__init__(host)
        self._release = release

    @override
    def sleep(self, stock: Stock) -> None:
        self._release()
        stock()
