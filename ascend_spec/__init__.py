"""Provides exact speculative decoding for vllm-ascend."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ascend_spec.sampling.batch import SamplingBatch
    from ascend_spec.sampling.drafting import sample_draft
    from ascend_spec.sampling.sequence_parallel import (
        gather_outputs_sp_to_tp,
        split_inputs_tp_to_sp,
    )
    from ascend_spec.sampling.verification import verify

__all__ = [
    "SamplingBatch",
    "gather_outputs_sp_to_tp",
    "sample_draft",
    "split_inputs_tp_to_sp",
    "verify",
]

# Loaded on first use: the command line and the emulator must start before torch is imported.
_MODULES = {
    "SamplingBatch": "batch",
    "gather_outputs_sp_to_tp": "sequence_parallel",
    "sample_draft": "drafting",
    "split_inputs_tp_to_sp": "sequence_parallel",
    "verify": "verification",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"ascend_spec.sampling.{_MODULES[name]}"), name)
