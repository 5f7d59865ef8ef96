"""Finds NaN before the host's masks and samplers can hide it."""

from typing import Any

from torch import Tensor
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.sample.output import SamplerOutput

from ascend_spec.hosts.faults import faults_of_nan_rows, nan_rows
from ascend_spec.hosts.plan import Mixin


class NanBeforeGrammar(Mixin):
    _nan_rows: Tensor | None = None

    def apply_grammar_bitmask(self, logits: Tensor, *args: Any, **kwargs: Any) -> None:
        self._nan_rows = nan_rows(logits)
        super().apply_grammar_bitmask(logits, *args, **kwargs)

    def take_nan_rows(self) -> Tensor | None:
        """None if this step had no mask."""
        found, self._nan_rows = self._nan_rows, None
        return found


class GuardedSampler(Mixin):
    """For the host's own samplers, where they are kept."""

    grammar: NanBeforeGrammar

    def __call__(self, logits: Tensor, input_batch: InputBatch, *args: Any) -> SamplerOutput:
        has_nan = self.grammar.take_nan_rows()
        has_nan = nan_rows(logits) if has_nan is None else has_nan
        output = super().__call__(logits, input_batch, *args)
        # Adaptive verification knows each request's rows on the device alone.
        output.num_nans = faults_of_nan_rows(has_nan, input_batch.cu_num_logits)
        return output
