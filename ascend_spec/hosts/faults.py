"""Carries each request's fault from the device to the scheduler, with the sampled tokens."""

from torch import Tensor
from vllm.v1.outputs import AsyncModelRunnerOutput, ModelRunnerOutput

from ascend_spec.ops.interface import Fault

CAUSES = {
    Fault.ALL_MASKED: "every token was masked, so none could be drawn",
    Fault.NAN: "the target model's logits held NaN",
    Fault.BAD_PARAMETER: "a sampling parameter was out of range",
}


def with_faults(
    output: ModelRunnerOutput | AsyncModelRunnerOutput, faults: Tensor
) -> ModelRunnerOutput | AsyncModelRunnerOutput:
    """`faults` is a CPU tensor whose copy was queued before that of the tokens.

    The host's wait for the tokens therefore covers it, and it costs no sync of its own.
    """
    if isinstance(output, AsyncModelRunnerOutput):
        return _PendingOutput(output, faults)
    # A partial prefill emits nothing, and its logits mean nothing.
    output.num_nans_in_logits = {
        output.req_ids[row]: int(faults[row])
        for row in faults.numpy().nonzero()[0]
        if output.sampled_token_ids[row]
    } or None
    return output


class _PendingOutput(AsyncModelRunnerOutput):
    def __init__(self, pending: AsyncModelRunnerOutput, faults: Tensor) -> None:
        self._pending, self._faults = pending, faults

    def get_output(self) -> ModelRunnerOutput:
        return with_faults(self._pending.get_output(), self._faults)
