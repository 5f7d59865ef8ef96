"""At the end of a prefill chunk the drafter gets the prompt's last token, not the next one.

Its cache, and so its drafts, then depend on where the other requests made the chunk end.
"""

from typing import Any

import numpy as np
from torch import Tensor
from vllm.v1.worker.gpu_input_batch import CachedRequestState

from ascend_spec.batch import upload
from ascend_spec.hosts.patching import Mixin, override


class NextPromptToken(Mixin):
    HOST = "vllm_ascend.spec_decode.llm_base_proposer:AscendSpecDecodeBaseProposer"

    @override
    def prepare_next_token_ids_padded(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        token_ids, counts = super().prepare_next_token_ids_padded(*args, **kwargs)
        runner, mended = self.runner, []
        for row in runner.discard_request_indices.np[: runner.num_discarded_requests]:
            state: CachedRequestState = runner.requests[runner.input_batch.req_ids[row]]
            computed = int(runner.optimistic_seq_lens_cpu[row])
            if state.prompt_token_ids is not None and computed < state.num_tokens:
                mended.append((row, state.get_token_id(computed)))
        if mended and self.vllm_config.parallel_config.prefill_context_parallel_size == 1:
            rows, following = upload(np.transpose(mended), self.device)
            token_ids[rows] = following.to(token_ids.dtype)
        return token_ids, counts
