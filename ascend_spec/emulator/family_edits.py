"""Holds the edits that only the newest models of 0.35 need, such as Qwen4 and DeepSeek-V4.1."""

from types import FunctionType, SimpleNamespace
from typing import Any

import torch

from ascend_spec.emulator import runtime
from ascend_spec.emulator.modules import ImportEdits, add_module, do_nothing

edits = ImportEdits()


def _take_the_cpu_for_an_npu(function: FunctionType) -> None:
    """Lets a function launch its kernel for CPU tensors. It compares their device with "npu"."""
    constants = ("cpu" if each == "npu" else each for each in function.__code__.co_consts)
    function.__code__ = function.__code__.replace(co_consts=tuple(constants))


@edits.after("vllm_ascend.attention.dsa_v1")
def _draft_window_by_its_kernel(module: Any) -> None:
    _take_the_cpu_for_an_npu(module.build_dspark_swa_indices)


@edits.after("vllm_ascend.ops.triton.compressor.compressor_triton")
@edits.after("vllm_ascend.ops.triton.qwen4_exp.qsa")
def _launching_for_cpu_tensors(module: Any) -> None:
    for function in vars(module).values():
        if isinstance(function, FunctionType) and function.__module__ == module.__name__:
            _take_the_cpu_for_an_npu(function)


@edits.after("vllm_ascend.models.qwen4_exp.ple_embedding")
def _n_gram_table_in_plain_memory(module: Any) -> None:
    """Gives the host's kernel the table's address, as if it were mapped for the device."""

    def table(shape: tuple[int, int], dtype: torch.dtype, *owner: Any) -> SimpleNamespace:
        rows = torch.empty(shape, dtype=dtype)
        addresses = torch.tensor([part.data_ptr() for part in rows.split(module.CHUNK_ROWS)])
        return SimpleNamespace(tensor=rows, ptrs=addresses, close=do_nothing)

    module.torch, module.HostUvaBuffer = runtime.TorchWithoutNpu(), table


@edits.after("vllm_ascend.models.glm5next.kda")
def _with_narrow_indices(module: Any) -> None:
    """Lets `index_copy_` take int32 indices, as CANN's does."""
    copy_rows = torch.Tensor.index_copy_
    setattr(torch.Tensor, "index_copy_", lambda x, dim, at, y: copy_rows(x, dim, at.long(), y))  # noqa: B010


@edits.after("vllm_ascend.models.deepseek_v41.engram_lifecycle")
def _without_deepgemm(module: Any) -> None:
    """Leaves out an Ascend 950's LM head, whose module registers an operator for the NPU alone."""
    name = "vllm_ascend.models.deepseek_v41.deepgemm_lmhead"
    add_module(name, configure_deepgemm_lmhead=do_nothing)


@edits.after("vllm_ascend.ops.triton.qwen4_exp.fused_gdn_prepare")
def _unpacking_in_torch(module: Any) -> None:
    """The kernel casts a loop's counter, which the interpreter keeps as a plain integer."""

    def unpack(self: Any, qkv: Any, b: Any, a: Any, core: Any, packed: Any, ba: Any) -> None:
        for output, part in zip(
            (qkv, b, a), (packed[:, : qkv.shape[1]], *ba.chunk(2, 1)), strict=True
        ):
            output.copy_(part)
        core.zero_()

    module.PackedGdnPrepareKernel.__call__ = unpack
    module.register_packed_gdn_prepare_warmup = do_nothing


@edits.after("vllm_ascend.models.qwen4_exp.ple")
def _without_internal_formats(module: Any) -> None:
    module._get_allow_internal_format = module._set_allow_internal_format = do_nothing


@edits.after("vllm_ascend.models.qwen4_exp.attention_dispatch")
def _prefill_row_by_row(module: Any) -> None:
    """Takes the host's path for decoding. That for prompts joins rows' blocks, only for speed."""
    dispatch = module.dispatch_qsa_attention
    module.dispatch_qsa_attention = lambda *args: dispatch(*args[:-1], None)
