"""Provides what the host's kernels expect of triton-ascend, on stock Triton's interpreter."""

import importlib
import operator
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from ascend_spec.emulator.modules import ImportEdits, lacking
from ascend_spec.emulator.runtime import returning

edits = ImportEdits()


def _like(block: Any, values: np.ndarray) -> Any:
    """Returns a block of the interpreter that holds `values`, in the dtype of `block`."""
    handle = type(block.handle)(np.ascontiguousarray(values), block.handle.dtype)
    return type(block)(handle, type(block.type)(block.dtype, list(values.shape)))


def _window(offsets: Any, sizes: Any, strides: Any) -> tuple[slice, ...]:
    spans = (map(operator.index, each) for each in zip(offsets, sizes, strides, strict=True))
    return tuple(slice(start, start + size * step, step) for start, size, step in spans)


def _extract_slice(block: Any, offsets: Any, sizes: Any, strides: Any) -> Any:
    return _like(block, block.handle.data[_window(offsets, sizes, strides)])


def _insert_slice(block: Any, part: Any, offsets: Any, sizes: Any, strides: Any) -> Any:
    values = block.handle.data.copy()
    values[_window(offsets, sizes, strides)] = part.handle.data
    return _like(block, values)


def _rounded(block: Any) -> Any:
    return _like(block, np.rint(block.handle.data))


def _sort(block: Any, dim: int = -1, descending: bool = False) -> Any:
    values = np.sort(block.handle.data, dim)
    return _like(block, np.flip(values, dim) if descending else values)


@edits.after("triton")
def _with_ascend_names(triton: Any) -> None:
    language, missing = triton.language, lacking("triton.language")
    vars(language).update(insert_slice=_insert_slice, extract_slice=_extract_slice)
    language.get_element = missing("get_element")
    language.extra.cann = SimpleNamespace(
        libdevice=SimpleNamespace(isnan=lambda x: x != x, nearbyint=_rounded),
        extension=SimpleNamespace(sort=_sort),
    )
    cores = {"num_aicore": 1, "num_vectorcore": 2}
    driver = SimpleNamespace(utils=SimpleNamespace(get_device_properties=returning(cores)))
    triton.runtime.driver.set_active(driver)


@edits.after("triton")
def _with_blocks_of_any_size(triton: Any) -> None:
    def arange(self: Any, start: int, end: int, *, ret_ty: Any = None) -> Any:
        block = ret_ty or triton.language.block_type(triton.language.int32, [end - start])
        handle = self.builder.create_make_range(block.to_ir(self.builder), start, end)
        return self.tensor(handle, block)

    triton._utils.is_power_of_two = returning(True)
    importlib.import_module("triton.language.semantic").TritonSemantic.arange = arange


@edits.after("triton.runtime.interpreter")
def _with_boolean_comparisons(module: Any) -> None:
    """Types a comparison's result as boolean; the interpreter gives it the type of its operands."""
    operate = module.InterpreterBuilder.binary_op

    def binary_op(*args: Any) -> Any:
        result = operate(*args)
        if result.data.dtype == np.bool_:
            result.dtype = module.tl.int1
        return result

    module.InterpreterBuilder.binary_op = binary_op


@edits.after("triton.runtime.interpreter")
def _with_bfloat16_arithmetic(module: Any) -> None:
    """Computes in fp32 and rounds. The interpreter would compute on the bits, and cut them off."""
    builder, tl = module.InterpreterBuilder, module.tl
    cast = builder.cast_impl

    def cast_impl(self: Any, source: Any, dtype: Any) -> Any:
        if dtype.scalar != tl.bfloat16:
            is_narrow = source.dtype.scalar == tl.bfloat16 and dtype.scalar != tl.float32
            return cast(self, cast(self, source, tl.float32) if is_narrow else source, dtype)
        wide = torch.from_numpy(np.array(cast(self, source, tl.float32).data))
        return module.TensorHandle(wide.bfloat16().view(torch.uint16).numpy(), tl.bfloat16)

    def in_fp32(operate: Any) -> Any:
        def widened(self: Any, *arguments: Any) -> Any:
            if arguments[0].dtype.scalar != tl.bfloat16:
                return operate(self, *arguments)
            *operands, operation = arguments
            result = operate(self, *(cast(self, x, tl.float32) for x in operands), operation)
            return result if result.data.dtype == np.bool_ else cast_impl(self, result, tl.bfloat16)

        return widened

    builder.unary_op, builder.binary_op = in_fp32(builder.unary_op), in_fp32(builder.binary_op)
    builder.cast_impl = cast_impl
