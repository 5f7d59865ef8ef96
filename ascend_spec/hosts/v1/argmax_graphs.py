"""Captures each of the drafter's graphs once more, without the draw, for greedy batches."""

from collections.abc import Callable
from typing import Any, NamedTuple

from vllm.config import CUDAGraphMode
from vllm.forward_context import BatchDescriptor
from vllm_ascend.compilation.acl_graph import ACLGraphWrapper, get_draft_graph_params
from vllm_ascend.worker.model_runner_v1 import NPUModelRunner

from ascend_spec.hosts.worker.second_graphs import SecondGraphs, sizes_with_a_second_graph


class _GraphWithADraw(NamedTuple):
    entries: dict[BatchDescriptor, Any]  # The host's table of the drafter's graphs.
    batch: BatchDescriptor
    params: Any  # Tables of its attention's tasks, by size.
    draft_len: int


class ArgmaxGraphs(SecondGraphs):
    def __init__(self) -> None:
        super().__init__()
        self.is_capturing = False
        self._with_a_draw: list[_GraphWithADraw] = []

    def note_a_draw(self, graphs: ACLGraphWrapper, batch: BatchDescriptor, draft_len: int) -> None:
        """Remembers the graph that is being captured."""
        entries = vars(graphs)["concrete_aclgraph_entries"]
        self._with_a_draw.append(
            _GraphWithADraw(entries, batch, get_draft_graph_params(), draft_len)
        )

    def capture(self, runner: NPUModelRunner, set_length: Callable[[int], None]) -> None:
        """Runs each batch as an idle rank would: the target replays, and the drafter captures."""
        self.is_capturing = True
        try:
            for entries, batch, params, draft_len in self._with_a_draw:
                size = batch.num_tokens
                wanted = sizes_with_a_second_graph(params.events, runner.vllm_config)
                if batch not in entries or size not in wanted:
                    continue
                tables = [table for table in vars(params).values() if size in table]
                set_length(draft_len)
                with self.capturing([(entries, batch), *((table, size) for table in tables)]):
                    del entries[batch]
                    for table in tables:
                        table[size] = [] if isinstance(table[size], list) else None
                    runner._dummy_run(
                        size,
                        cudagraph_runtime_mode=CUDAGraphMode.FULL,
                        uniform_decode=batch.uniform,
                        skip_eplb=True,
                    )
        finally:
            self.is_capturing, self._with_a_draw = False, []
