"""Gives DFlash or DSpark a block of fewer than K drafts, so that the rest can be looked up."""

from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from torch import Tensor
from vllm.config import CUDAGraphMode
from vllm.forward_context import BatchDescriptor, get_forward_context
from vllm_ascend.compilation.acl_graph import get_draft_graph_params
from vllm_ascend.spec_decode.dflash_proposer import AscendDflashProposer

from ascend_spec.hosts.patching import Stock, Wrapper, override, set_existing_attrs
from ascend_spec.policy.schedule import Shape


def shorten_the_block(proposer: Any, shape: Shape) -> None:
    if proposer.method == "dspark":  # The host never captures it.
        drafts = proposer._dspark_draft_buffer[:, : shape.passes + 1].contiguous()
        queries = proposer.num_query_per_req - shape.lookups
        set_existing_attrs(proposer, _dspark_draft_buffer=drafts, num_query_per_req=queries)
    else:
        _NarrowerGraphs(proposer, shape).attach()


class _NarrowerGraphs(Wrapper):
    """Gives each of the target's full graphs one of the drafter's, with fewer rows a request.

    The host takes the two to have the same number of tokens.
    """

    HOST = AscendDflashProposer

    def __init__(self, proposer: Any, shape: Shape) -> None:
        super().__init__(proposer)
        self._target_rows, self._rows = shape.length + 1, shape.passes + 1

    @override
    def dummy_run(self, stock: Stock, num_tokens: int, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("aclgraph_runtime_mode") == CUDAGraphMode.FULL and self.host.use_cuda_graph:
            batch = kwargs["batch_descriptor"] = self._narrowed(kwargs["batch_descriptor"])
            for table in vars(get_draft_graph_params()).values():
                if num_tokens in table:
                    is_list = isinstance(table[num_tokens], list)
                    table.setdefault(batch.num_tokens, [] if is_list else None)
            num_tokens = batch.num_tokens
        stock(num_tokens, *args, **kwargs)

    @override
    def _run_merged_draft(self, stock: Stock, *args: Any, **kwargs: Any) -> Tensor:
        """Makes a graph store the context of all the rows that the target has verified."""
        context = get_forward_context()
        if context.cudagraph_runtime_mode == CUDAGraphMode.FULL:
            num_context = context.batch_descriptor.num_reqs * self._target_rows
            set_existing_attrs(self.host, _dflash_num_context=num_context)
        return stock(*args, **kwargs)

    @override
    def _propose(self, stock: Stock, *args: Any, **kwargs: Any) -> Tensor:
        runner = self.host.runner
        theirs = runner.cudagraph_dispatcher

        def dispatch(num_tokens: int, uniform_decode: bool, **rest: Any) -> Any:
            widened = -(-num_tokens // self._rows) * self._target_rows
            mode, batch = theirs.dispatch(widened, uniform_decode, **rest)
            if mode == CUDAGraphMode.FULL:
                return mode, self._narrowed(batch)
            return theirs.dispatch(num_tokens, False, **rest)

        pad = runner._pad_query_start_loc_for_fia

        def pad_our_rows(*given: Any, **named: Any) -> int:
            set_existing_attrs(runner, uniform_decode_query_len=self._rows)
            try:
                return pad(*given, **named)
            finally:
                set_existing_attrs(runner, uniform_decode_query_len=self._target_rows)

        ours = SimpleNamespace(dispatch=dispatch)
        set_existing_attrs(runner, cudagraph_dispatcher=ours)
        set_existing_attrs(runner, _pad_query_start_loc_for_fia=pad_our_rows)
        try:
            return stock(*args, **kwargs)
        finally:
            set_existing_attrs(runner, cudagraph_dispatcher=theirs)
            set_existing_attrs(runner, _pad_query_start_loc_for_fia=pad)

    def _narrowed(self, batch: BatchDescriptor) -> BatchDescriptor:
        return replace(batch, num_tokens=batch.num_reqs * self._rows)
