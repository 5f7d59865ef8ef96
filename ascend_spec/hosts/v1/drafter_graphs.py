"""Captures the drafter's graphs again: without the draw, and with fewer passes."""

from collections.abc import Hashable
from typing import Any, NamedTuple

from vllm.config import CUDAGraphMode
from vllm.forward_context import BatchDescriptor
from vllm_ascend.compilation.acl_graph import ACLGraphWrapper, get_draft_graph_params
from vllm_ascend.worker.model_runner_v1 import NPUModelRunner

from ascend_spec.hosts.worker.second_graphs import SecondGraphs


class FirstGraph(NamedTuple):
    entries: dict[BatchDescriptor, Any]  # The host's table of the drafter's graphs.
    batch: BatchDescriptor
    params: Any  # Tables of its attention's tasks, by size.
    length: int  # That which the target has verified.


class DrafterGraphs(SecondGraphs):
    def __init__(self) -> None:
        super().__init__()
        self.captures_argmax = self.is_recapturing = False
        self._noted: list[FirstGraph] = []

    def note(self, graphs: ACLGraphWrapper, batch: BatchDescriptor, length: int) -> None:
        """Remembers the graph that is being captured."""
        if not self.is_recapturing:
            entries = vars(graphs)["concrete_aclgraph_entries"]
            self._noted.append(FirstGraph(entries, batch, get_draft_graph_params(), length))

    def take_first_graphs(self) -> list[FirstGraph]:
        """Returns those that were captured and kept, the smallest first."""
        noted, self._noted = self._noted, []
        kept = (graph for graph in noted if graph.batch in graph.entries)
        return sorted(kept, key=lambda graph: graph.batch.num_tokens)

    def capture_again(
        self, name: Hashable, graph: FirstGraph, is_argmax: bool, runner: NPUModelRunner
    ) -> None:
        """Runs a batch as an idle rank would: the target replays, and the drafter captures."""
        entries, batch, params, length = graph
        size = batch.num_tokens
        tables = [table for table in vars(params).values() if size in table]
        self.captures_argmax, self.is_recapturing = is_argmax, True
        try:
            with self.capturing(name, [(entries, batch), *((table, size) for table in tables)]):
                del entries[batch]
                for table in tables:
                    table[size] = [] if isinstance(table[size], list) else None
                runner._dummy_run(
                    batch.num_reqs * (length + 1) if batch.uniform else size,
                    cudagraph_runtime_mode=CUDAGraphMode.FULL,
                    uniform_decode=batch.uniform,
                    skip_eplb=True,
                )
        finally:
            self.captures_argmax = self.is_recapturing = False
