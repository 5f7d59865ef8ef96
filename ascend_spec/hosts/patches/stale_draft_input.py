"""Gives the drafter's first pass no input of a neighbour, of padding or of an earlier step."""

from typing import Any

from torch import Tensor
from vllm_ascend.attention.utils import AscendCommonAttentionMetadata
from vllm_ascend.spec_decode.llm_base_proposer import AscendSpecDecodeBaseProposer

from ascend_spec.hosts.patching import Stock, override, set_existing_attrs
from ascend_spec.hosts.planning.common import uses_context_parallelism
from ascend_spec.hosts.planning.plan_v1 import BLOCK_METHODS
from ascend_spec.hosts.worker.state import WorkerWrapper
from ascend_spec.ops.torch_backend.forms import store


class OwnDraftInput(WorkerWrapper):
    HOST = AscendSpecDecodeBaseProposer

    @override
    def set_inputs_first_pass(
        self, stock: Stock, *, cad: AscendCommonAttentionMetadata, next_token_ids: Tensor, **kw: Any
    ) -> Any:
        proposer = self.host
        if proposer.method in BLOCK_METHODS:  # They lay out their inputs afresh.
            return stock(cad=cad, next_token_ids=next_token_ids, **kw)
        if proposer.needs_extra_input_slots:
            # The host counts requests by this table, which keeps the rows of a padded batch.
            set_existing_attrs(cad, block_table_tensor=cad.block_table_tensor[: cad.num_reqs])
        result = stock(cad=cad, next_token_ids=next_token_ids, **kw)
        if not (proposer.needs_extra_input_slots or uses_context_parallelism(proposer.vllm_config)):
            # After a rejection the host leaves a request's last input as it was, and its later
            # draft steps attend to that.
            store(proposer.input_ids, cad.query_start_loc[1:] - 1, next_token_ids)
        return result
