"""One penalised request makes the runner pad every prompt to the longest, and upload them.

It does so whenever the batch changes, for its own sampler alone.
"""

from ascend_spec.hosts.patching import Stock, override


class NoPaddedPrompts:
    HOST = "vllm_ascend.worker.npu_input_batch:NPUInputBatch"

    @override
    def _make_prompt_token_ids_cpu_tensor(self, stock: Stock) -> None:
        return None
