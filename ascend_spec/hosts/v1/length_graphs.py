"""Full graphs for each draft length. The host captures them for the longest alone.

It keys a graph's attention tasks by the number of tokens, so each length needs tables of its own.
A step swaps them in, and between steps the runner is as the host made it.
"""

import copy
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from vllm.config import CUDAGraphMode
from vllm_ascend.compilation import acl_graph
from vllm_ascend.utils import enable_sp

from ascend_spec.hosts.channel import StepOrders
from ascend_spec.hosts.log import logger
from ascend_spec.hosts.patching import override, write
from ascend_spec.hosts.plan import Plan
from ascend_spec.hosts.runner import BaseSpecRunner
from ascend_spec.options import KEY

MOST_FURTHER_GRAPHS = 32  # Each takes streams of the device, which has few.


@dataclass(frozen=True)
class _Graphs:
    dispatcher: Any
    of_target: Any
    of_drafter: Any


class GraphsByLength(BaseSpecRunner):
    def attach(self, plan: Plan) -> None:
        super().attach(plan)
        self._graphs: dict[int, _Graphs] = {}

    def _follow(self, orders: StepOrders) -> None:
        super()._follow(orders)
        if self._plan.lengths:  # Any other length is the host's own doing.
            self._draft(orders.draft_len)

    def _end_step(self) -> None:
        self._draft(None)
        self._verify_at(self.num_spec_tokens)

    def _draft(self, length: int | None) -> None:
        if self._proposer is not None:
            self._proposer.draft_next(self.num_spec_tokens if length is None else length)

    def _verify_at(self, length: int) -> None:
        """A length without graphs counts as the longest, for which its batch is not uniform."""
        length = length if length in self._graphs else self.num_spec_tokens
        if self._graphs and length + 1 != self.uniform_decode_query_len:
            graphs = self._graphs[length]
            write(self, uniform_decode_query_len=length + 1, decode_token_per_req=length + 1)
            write(self, cudagraph_dispatcher=graphs.dispatcher)
            write(acl_graph, _graph_params=graphs.of_target, _draft_graph_params=graphs.of_drafter)

    @override
    def _prepare_inputs(self, scheduler_output: Any, num_scheduled_tokens: np.ndarray) -> Any:
        if self._graphs:
            is_uniform = num_scheduled_tokens.min() == (width := int(num_scheduled_tokens.max()))
            self._verify_at(width - 1 if is_uniform else self.num_spec_tokens)
        return super()._prepare_inputs(scheduler_output, num_scheduled_tokens)

    @override
    def _update_full_graph_params_if_needed(self, *args: Any, **kwargs: Any) -> None:
        """MLA lays out a replay's queries by the config's length."""
        config = self.speculative_config
        if self._graphs:
            shortened = copy.copy(config)
            write(shortened, num_speculative_tokens=self.uniform_decode_query_len - 1)
            write(self, speculative_config=shortened)
        try:
            super()._update_full_graph_params_if_needed(*args, **kwargs)
        finally:
            write(self, speculative_config=config)

    @override
    def _capture_cudagraphs(
        self, batch_descriptors: list[Any], cudagraph_runtime_mode: CUDAGraphMode, **kwargs: Any
    ) -> None:
        super()._capture_cudagraphs(batch_descriptors, cudagraph_runtime_mode, **kwargs)
        shorter = [length for length in self._plan.lengths if length < self.num_spec_tokens]
        if not shorter or self.compilation_config.cudagraph_mode != CUDAGraphMode.FULL_DECODE_ONLY:
            return
        longest = _Graphs(
            self.cudagraph_dispatcher, acl_graph._graph_params, acl_graph._draft_graph_params
        )
        self._graphs = {self.num_spec_tokens: longest}
        counts = {descriptor.num_reqs for descriptor in batch_descriptors}
        most = MOST_FURTHER_GRAPHS // len(shorter)
        sizes_by_length = {length: self._sizes_for(length, counts, most) for length in shorter}
        for length, sizes in reversed(sizes_by_length.items()):
            if sizes:
                self._graphs[length] = _empty_graphs(longest.dispatcher, length, sizes)
                self._verify_at(length)
                self._draft(length)
                for mode, descriptors in self.cudagraph_dispatcher.get_capture_descs():
                    super()._capture_cudagraphs(descriptors, mode, **kwargs)
        self._end_step()
        logger.info(
            "%s: captured %d further full graphs, of at most %d. Tokens by K: %s.",
            KEY,
            sum(map(len, sizes_by_length.values())),
            MOST_FURTHER_GRAPHS,
            sizes_by_length,
        )

    def _sizes_for(self, length: int, request_counts: set[int], most: int) -> list[int]:
        """In tokens. Narrower requests fit a larger batch into the largest graph."""
        ranks = self.parallel_config.tensor_parallel_size if enable_sp(self.vllm_config) else 1
        width, unit = length + 1, math.lcm(length + 1, ranks)
        limit = min(self.max_num_reqs * width, self.compilation_config.max_cudagraph_capture_size)
        largest = limit // unit * unit
        wanted = {min(math.ceil(count * width / unit) * unit, largest) for count in request_counts}
        sizes = sorted((wanted | {largest}) - {0}, reverse=True)
        return sorted(sizes[:: math.ceil(len(sizes) / most) or 1])


def _empty_graphs(longest: Any, length: int, sizes: list[int]) -> _Graphs:
    """`longest` is the host's dispatcher."""
    dispatcher, config = copy.copy(longest), copy.copy(longest.compilation_config)
    write(config, cudagraph_capture_sizes=sizes, max_cudagraph_capture_size=sizes[-1])
    write(config, compile_sizes=[])
    write(dispatcher, compilation_config=config, uniform_decode_query_len=length + 1)
    write(dispatcher, cudagraph_keys={mode: set() for mode in longest.cudagraph_keys})
    dispatcher.initialize_cudagraph_keys(longest.cudagraph_mode, length + 1)
    write(acl_graph, _graph_params=None, _draft_graph_params=None)
    acl_graph.set_graph_params(sizes)
    acl_graph.set_draft_graph_params(sizes)
    return _Graphs(dispatcher, acl_graph._graph_params, acl_graph._draft_graph_params)
