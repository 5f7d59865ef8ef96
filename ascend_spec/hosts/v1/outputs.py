"""Puts a step's faults into the runner's output."""

from torch import Tensor
from vllm.v1.outputs import AsyncModelRunnerOutput, ModelRunnerOutput


def with_faults(
    output: ModelRunnerOutput | AsyncModelRunnerOutput, faults: Tensor
) -> ModelRunnerOutput | AsyncModelRunnerOutput:
    """`faults` is a CPU tensor whose copy was queued before that of the tokens.

    The host's wait for the tokens therefore covers it, and it costs no sync of its own.
    """
    if isinstance(output, AsyncModelRunnerOutput):
        return _PendingOutput(output, faults)
    found = faults.numpy().nonzero()[0]
    output.num_nans_in_logits = {output.req_ids[row]: int(faults[row]) for row in found}
    return output


class _PendingOutput(AsyncModelRunnerOutput):
    def __init__(self, pending: AsyncModelRunnerOutput, faults: Tensor) -> None:
        self._pending, self._faults = pending, faults

    def get_output(self) -> ModelRunnerOutput:
        return with_faults(self._pending.get_output(), self._faults)
