"""Gives the drafter the prompt's next token at the end of a prefill chunk.

The host gives it the prompt's last one, so its drafts depend on where a chunk happened to end.
"""

from typing import Any

import numpy as np
from torch import Tensor
from vllm.v1.worker.gpu_input_batch import CachedRequestState
from vllm_ascend.spec_decode.llm_base_proposer import AscendSpecDecodeBaseProposer

from ascend_spec.hosts.patching import Stock, override
from ascend_spec.hosts.worker.state import WorkerWrapper
from ascend_spec.ops.torch_backend.forms import store
from ascend_spec.sampling.batch import upload


class NextPromptToken(WorkerWrapper):
    HOST = AscendSpecDecodeBaseProposer

    @override
    def prepare_next_token_ids_padded(
        self, stock: Stock, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        token_ids, counts = stock(*args, **kwargs)
        runner, corrections = self.host.runner, []
        for row in runner.discard_request_indices.np[: runner.num_discarded_requests]:
            state: CachedRequestState = runner.requests[runner.input_batch.req_ids[row]]
            computed = int(runner.optimistic_seq_lens_cpu.numpy()[row])
            if state.prompt_token_ids is not None and computed < state.num_tokens:
                corrections.append((row, state.get_token_id(computed)))
        if corrections and runner.parallel_config.prefill_context_parallel_size == 1:
            rows, following = upload(np.transpose(corrections), self.host.device)
            store(token_ids, rows, following.to(token_ids.dtype))
        return token_ids, counts
