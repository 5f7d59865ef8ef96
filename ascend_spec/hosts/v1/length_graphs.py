"""Captures full graphs for each draft length. The host has them for the longest alone.

It keys a graph's attention tasks by the number of tokens, so each length needs tables of its own.
A step swaps them in, and between steps the runner is as the host made it.
"""

import copy
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from vllm.config import CUDAGraphMode
from vllm.v1.core.sched.output import SchedulerOutput
from vllm_ascend.compilation import acl_graph
from vllm_ascend.utils import enable_sp
from vllm_ascend.worker.model_runner_v1 import NPUModelRunner

from ascend_spec.hosts.log import logger
from ascend_spec.hosts.messages import step_config_of
from ascend_spec.hosts.patching import Stock, Wrapper, override, set_existing_attrs
from ascend_spec.hosts.planning.plan import Plan
from ascend_spec.hosts.v1.proposer import SpecProposer
from ascend_spec.options import KEY
from ascend_spec.policy.schedule import Shape

MOST_FURTHER_GRAPHS = 32  # Each takes streams of the device, which has few.


class _Graphs(NamedTuple):
    dispatcher: Any
    of_target: Any
    of_drafter: Any


class LengthGraphs(Wrapper):
    """Runs each step of a schedule at its own draft length."""

    HOST = NPUModelRunner

    def __init__(self, runner: Any, plan: Plan, proposer: SpecProposer | None) -> None:
        super().__init__(runner)
        self._plan, self._proposer = plan, proposer
        self._num_spec_tokens: int = self.host.num_spec_tokens
        self._graphs: dict[int, _Graphs] = {}

    def draft(self, shape: Shape | None) -> None:
        """Sets what the proposer drafts next. None is the most."""
        if self._proposer is not None:
            self._proposer.draft_next(shape or self._plan.shape_of())

    def verify_at(self, length: int) -> None:
        """Swaps in a length's graphs. One without any runs as a ragged batch of the longest."""
        length = length if length in self._graphs else self._num_spec_tokens
        if self._graphs and length + 1 != self.host.uniform_decode_query_len:
            graphs = self._graphs[length]
            set_existing_attrs(
                self.host, uniform_decode_query_len=length + 1, decode_token_per_req=length + 1
            )
            set_existing_attrs(self.host, cudagraph_dispatcher=graphs.dispatcher)
            set_existing_attrs(
                acl_graph, _graph_params=graphs.of_target, _draft_graph_params=graphs.of_drafter
            )

    def end_step(self) -> None:
        self.draft(None)
        self.verify_at(self._num_spec_tokens)

    @override
    def execute_model(
        self, stock: Stock, scheduler_output: SchedulerOutput, *args: Any, **kwargs: Any
    ) -> Any:
        self.draft(step_config_of(scheduler_output).shape)
        return stock(scheduler_output, *args, **kwargs)

    @override
    def sample_tokens(self, stock: Stock, *args: Any, **kwargs: Any) -> Any:
        output = stock(*args, **kwargs)
        self.end_step()
        return output

    @override
    def _prepare_inputs(
        self, stock: Stock, scheduler_output: Any, num_scheduled_tokens: np.ndarray
    ) -> Any:
        if self._graphs:
            min_rows, max_rows = int(num_scheduled_tokens.min()), int(num_scheduled_tokens.max())
            self.verify_at(max_rows - 1 if min_rows == max_rows else self._num_spec_tokens)
        return stock(scheduler_output, num_scheduled_tokens)

    @override
    def _update_full_graph_params_if_needed(self, stock: Stock, *args: Any, **kwargs: Any) -> None:
        """Shows the step's length in the config, by which MLA lays out a replay's queries."""
        config = self.host.speculative_config
        if self._graphs:
            shortened = copy.copy(config)
            length = self.host.uniform_decode_query_len - 1
            set_existing_attrs(shortened, num_speculative_tokens=length)
            set_existing_attrs(self.host, speculative_config=shortened)
        try:
            stock(*args, **kwargs)
        finally:
            set_existing_attrs(self.host, speculative_config=config)

    def capture(self, attempt: Callable[[Callable[[], None], str], bool]) -> None:
        """Captures the shorter lengths, up to the first for which `attempt` finds no room."""
        shorter = [length for length in self._plan.lengths if length < self._num_spec_tokens]
        host = self.host
        if not shorter or host.compilation_config.cudagraph_mode != CUDAGraphMode.FULL_DECODE_ONLY:
            return
        tables = acl_graph._graph_params, acl_graph._draft_graph_params
        original = _Graphs(host.cudagraph_dispatcher, *tables)
        self._graphs = {self._num_spec_tokens: original}
        batches = (batch for _, own in original.dispatcher.get_capture_descs() for batch in own)
        counts = {batch.num_reqs for batch in batches}
        captured: dict[int, list[int]] = {}
        for length in reversed(shorter):
            if sizes := self._sizes_for(length, counts, MOST_FURTHER_GRAPHS // len(shorter)):
                self._graphs[length] = _empty_graphs(original.dispatcher, length, sizes)
                self.verify_at(length)
                self.draft(self._plan.shape_of(length))
                if not attempt(self._capture_this_length, f"K={length} and below"):
                    self._free(length)
                    break
                captured[length] = sizes
        self.end_step()
        count = f"{sum(map(len, captured.values()))} further full graphs"
        limit, by_length = f"of at most {MOST_FURTHER_GRAPHS}", dict(sorted(captured.items()))
        logger.info("%s: captured %s, %s. Tokens by K: %s.", KEY, count, limit, by_length)

    def release(self) -> None:
        self._graphs = {}

    def _capture_this_length(self) -> None:
        for mode, batches in self.host.cudagraph_dispatcher.get_capture_descs():
            self.host._capture_cudagraphs(batches, mode)

    def _free(self, length: int) -> None:
        """Gives back the streams of a length that was captured only in part."""
        for _, batches in self._graphs.pop(length).dispatcher.get_capture_descs():
            for wrapper, batch in itertools.product(acl_graph._acl_graph_wrappers, batches):
                wrapper.concrete_aclgraph_entries.pop(batch, None)

    def _sizes_for(self, length: int, request_counts: set[int], max_graphs: int) -> list[int]:
        """Returns the sizes to capture, in tokens. Shorter drafts fit more requests in a graph."""
        host, rows = self.host, length + 1
        ranks = host.parallel_config.tensor_parallel_size if enable_sp(host.vllm_config) else 1
        unit = math.lcm(rows, ranks)
        limit = min(host.max_num_reqs * rows, host.compilation_config.max_cudagraph_capture_size)
        largest = limit // unit * unit
        wanted = {min(math.ceil(count * rows / unit) * unit, largest) for count in request_counts}
        sizes = sorted((wanted | {largest}) - {0}, reverse=True)
        return sorted(sizes[:: math.ceil(len(sizes) / max_graphs) or 1])


def _empty_graphs(original: Any, length: int, sizes: list[int]) -> _Graphs:
    """Returns the tables for one length, made after `original`, the host's own dispatcher."""
    dispatcher, config = copy.copy(original), copy.copy(original.compilation_config)
    set_existing_attrs(config, cudagraph_capture_sizes=sizes, max_cudagraph_capture_size=sizes[-1])
    set_existing_attrs(config, compile_sizes=[])
    set_existing_attrs(dispatcher, compilation_config=config, uniform_decode_query_len=length + 1)
    set_existing_attrs(dispatcher, cudagraph_keys={mode: set() for mode in original.cudagraph_keys})
    dispatcher.initialize_cudagraph_keys(original.cudagraph_mode, length + 1)
    set_existing_attrs(acl_graph, _graph_params=None, _draft_graph_params=None)
    acl_graph.set_graph_params(sizes)
    acl_graph.set_draft_graph_params(sizes)
    return _Graphs(dispatcher, acl_graph._graph_params, acl_graph._draft_graph_params)
