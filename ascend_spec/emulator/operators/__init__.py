"""Provides stand-ins for the device's operators, with their argument names, one module a family."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ascend_spec.emulator import graphs
from ascend_spec.emulator.modules import add_module, lacking
from ascend_spec.emulator.operators import (  # noqa: F401
    attention,
    block_sparse_attention,
    compressed_attention,
    dense,
    gdn,
    hyper_connections,
    inputs,
    kda,
    lora,
    mc2,
    mla,
    moe,
    quantised,
    shared_entries,
    sparse_attention,
)
from ascend_spec.emulator.operators.registry import ATB, CANN, CUSTOM, FLA, STAND_INS, TORCH_NPU


class MissingOperatorError(NotImplementedError, AttributeError):
    """Signals a missing operator.

    It is an `AttributeError` too, as the host looks for some custom operators with `hasattr`.
    """


def install(torch_npu: ModuleType) -> None:
    owners = {TORCH_NPU: torch_npu, ATB: add_module(ATB), CUSTOM: torch.ops._C_ascend}
    for name in ("fla_npu", "fla_npu.ops", FLA):
        owners[FLA] = add_module(name)
    owners[CANN] = torch.ops.cann_ops_transformer
    for stand_in in STAND_INS:
        vars(owners[stand_in.owner])[stand_in.name] = stand_in.call
    for name in ("npu_fused_infer_attention_score", "npu_fused_infer_attention_score_v2"):
        getattr(torch_npu, name).out = _into_buffer(getattr(torch_npu, name))
        setattr(torch_npu, f"_{name}_get_max_workspace", lambda *args, **kwargs: torch.empty(0))
    vars(torch_npu)["__getattr__"] = lacking(TORCH_NPU)
    vars(torch.ops.npu)["npu_clipped_swiglu"] = torch_npu.npu_clipped_swiglu
    _name_missing_custom_operators()


def install_cann_library() -> None:
    """Makes its package importable. It has only our stand-ins, as the host probes for others."""
    members = {each.name: each.call for each in STAND_INS if each.owner == CANN}
    path = CANN
    for part in ("", ".ops", ".attention", ".generic_block_sparse_attention"):
        del vars(add_module(path := path + part, **members))["__getattr__"]


def _into_buffer(operator: Callable[..., tuple[Tensor, Any]]) -> Callable[..., tuple[Tensor, ...]]:
    """Returns a form of `operator` that writes into `out`.

    The host captures this form, and updates its arguments before each replay.
    """

    @graphs.kernel
    def into(*args: Any, out: list[Tensor], workspace: Tensor | None = None, **kwargs: Any) -> None:
        output, log_totals = operator(*args, **kwargs)
        out[0].copy_(output.view_as(out[0]))
        if kwargs.get("return_softmax_lse") or kwargs.get("softmax_lse_flag"):
            out[1].copy_(log_totals.view_as(out[1]))

    def call(*args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        into(*args, **kwargs)
        return tuple(kwargs["out"])

    return call


def _name_missing_custom_operators() -> None:
    namespace: Any = type(torch.ops._C_ascend)
    look_up = namespace.__getattr__

    def find(owner: Any, name: str) -> Any:
        try:
            return look_up(owner, name)
        except AttributeError:
            if owner is not torch.ops._C_ascend:
                raise
        raise MissingOperatorError(f"the NPU emulator has no {CUSTOM}.{name}")

    namespace.__getattr__ = find
