"""Keeps the batch of an idle rank's dummy drafts within `max_num_seqs`, under LM-head TP.

The host makes up one request for every K + 1 tokens of the busiest rank. While that one prefills,
they outnumber the rows that the ranks' logits are padded to, and the idle rank dies.
"""

from typing import Any

from torch import Tensor
from vllm_ascend.compilation.acl_graph import ACLGraphWrapper
from vllm_ascend.spec_decode.llm_base_proposer import AscendSpecDecodeBaseProposer

from ascend_spec.hosts.patching import Stock, override, set_existing_attrs
from ascend_spec.hosts.worker.state import WorkerWrapper


class FewerDummyRequests(WorkerWrapper):
    HOST = AscendSpecDecodeBaseProposer

    def attach(self) -> None:
        super().attach()
        if isinstance(graphs := self.host._runnable, ACLGraphWrapper):  # It holds the old method.
            set_existing_attrs(graphs, runnable=self.host._run_merged_draft)
        else:
            set_existing_attrs(self.host, _runnable=self.host._run_merged_draft)

    @override
    def _run_merged_draft(
        self, stock: Stock, *, batch_size: int, token_indices_to_sample: Tensor, **kwargs: Any
    ) -> Tensor:
        indices, max_num_reqs = token_indices_to_sample, self.host.runner.max_num_reqs
        if batch_size > max_num_reqs:
            batch_size, indices = max_num_reqs, indices[: len(indices) // batch_size * max_num_reqs]
        return stock(batch_size=batch_size, token_indices_to_sample=indices, **kwargs)
