"""Finds each step's faults, also where the host's grammar mask or its sampler would hide NaN."""

from typing import Any

from torch import Tensor
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.sample.output import SamplerOutput
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.spec_decode.target_dependent_ar.speculator import (
    TargetDependentARSpeculator,
)
from vllm.v1.worker.gpu.structured_outputs import StructuredOutputsWorker

from ascend_spec.hosts.patching import Mixin, Stock, Wrapper, override, set_existing_attrs
from ascend_spec.hosts.v2.sampler import OutputWithFaults
from ascend_spec.hosts.worker.state import WorkerWrapper
from ascend_spec.ops.interface import Fault
from ascend_spec.step.faults import faults_of_nan_rows, nan_rows


def faults_in(output: Any, batch: InputBatch) -> Tensor | None:
    """Returns each request's fault, from the output of the plugin's sampler or the host's."""
    if isinstance(output, OutputWithFaults):
        return output.faults
    if (counts := output.num_nans) is None:
        return None
    if len(counts) == batch.num_reqs:  # One row each, or summed by the batch sharder.
        return (counts > 0).int() * Fault.NAN
    return faults_of_nan_rows(counts > 0, batch.cu_num_logits)


class NanBeforeGrammar(Wrapper):
    """Notes the rows with NaN before a grammar's mask overwrites it."""

    HOST = StructuredOutputsWorker
    _nan_rows: Tensor | None = None

    @override
    def apply_grammar_bitmask(self, stock: Stock, logits: Tensor, *args: Any, **kw: Any) -> None:
        self._nan_rows = nan_rows(logits)
        stock(logits, *args, **kw)

    def take_nan_rows(self) -> Tensor | None:
        """Returns a flag for each row, or None if this step had no mask."""
        found, self._nan_rows = self._nan_rows, None
        return found


class NanWithoutDrafts(WorkerWrapper):
    """Watches the drafter's pass in a step that wants no drafts, which still fills its cache."""

    HOST = TargetDependentARSpeculator
    _num_reqs = 0  # In such a pass.

    @override
    def _prefill(self, stock: Stock, num_reqs: int, *args: Any, **kwargs: Any) -> None:
        self._num_reqs = num_reqs if kwargs.get("skip_sample") else 0
        stock(num_reqs, *args, **kwargs)

    @override
    def _run_model(self, stock: Stock, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        outputs: tuple[Tensor, Tensor] = stock(*args, **kwargs)
        if self._num_reqs and self.host.pcp_manager is None:  # It would split the rows.
            last_rows = self.host.last_token_indices[: self._num_reqs]
            self.state.reporter.nan_drafts.watch(outputs[0][last_rows])
        self._num_reqs = 0
        return outputs


class GuardedSampler(Mixin):
    """Makes a sampler of the host's, where that is kept, count one NaN for each row with any."""

    HOST = Sampler

    def look_for_nan_with(self, grammar: NanBeforeGrammar) -> None:
        self._grammar = grammar

    @override
    def __call__(self, logits: Tensor, *args: Any, **kwargs: Any) -> SamplerOutput:
        has_nan = self._grammar.take_nan_rows()
        has_nan = nan_rows(logits) if has_nan is None else has_nan
        output: SamplerOutput = super().__call__(logits, *args, **kwargs)
        set_existing_attrs(output, num_nans=has_nan.int())
        return output
