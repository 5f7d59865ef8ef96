"""Keeps the queries of a drafter that makes all drafts in one pass inside the context limit.

Near the limit the host puts them past the request's row of the block table. A device would then
read and write another request's blocks. Here they take the last places inside, which changes only
the drafts of a request's last few tokens.
"""

from typing import Any

from torch import Tensor
from vllm_ascend.attention.utils import AscendCommonAttentionMetadata
from vllm_ascend.spec_decode.llm_base_proposer import AscendSpecDecodeBaseProposer

from ascend_spec.hosts.patching import Stock, override, set_existing_attrs
from ascend_spec.hosts.planning.plan_v1 import BLOCK_METHODS
from ascend_spec.hosts.worker.state import WorkerWrapper


class QueriesStayInside(WorkerWrapper):
    HOST = AscendSpecDecodeBaseProposer

    def fits(self) -> bool:
        return bool(self.host.parallel_drafting)

    @override
    def set_inputs_first_pass(
        self,
        stock: Stock,
        *,
        cad: AscendCommonAttentionMetadata,
        num_rejected_tokens_gpu: Tensor | None,
        **kwargs: Any,
    ) -> Any:
        proposer, rejected = self.host, num_rejected_tokens_gpu
        limit, num_queries = proposer.max_model_len, proposer.num_speculative_tokens + 1
        lengths = proposer.runner.optimistic_seq_lens_cpu.numpy()[: cad.num_reqs]
        if lengths.max() + num_queries <= limit:
            return stock(cad=cad, num_rejected_tokens_gpu=rejected, **kwargs)
        if proposer.method in BLOCK_METHODS:  # Their kernel finds the queries' slots by the length.
            max_context = limit - num_queries
            kept = cad.seq_lens if rejected is None else cad.seq_lens - rejected
            set_existing_attrs(cad, seq_lens=cad.seq_lens - (kept - max_context).clamp_(min=0))
        inputs = stock(cad=cad, num_rejected_tokens_gpu=rejected, **kwargs)
        num_tokens, extended = inputs[0], inputs[2]
        proposer._get_positions(num_tokens).clamp_(max=limit - 1)
        for name in ("seq_lens", "seq_lens_cpu", "_seq_lens_cpu"):
            if (values := getattr(extended, name)) is not None:
                set_existing_attrs(extended, **{name: values.clamp(max=limit)})
        return inputs
