"""Skips the upload of every prompt, padded to the longest, when one request has a penalty.

The host does that whenever the batch changes, for its own sampler alone.
"""

from vllm_ascend.worker.npu_input_batch import NPUInputBatch

from ascend_spec.hosts.patching import Stock, override
from ascend_spec.hosts.worker.state import WorkerWrapper


class NoPaddedPrompts(WorkerWrapper):
    HOST = NPUInputBatch

    @override
    def _make_prompt_token_ids_cpu_tensor(self, stock: Stock) -> None:
        return None
