"""Provides what the host's kernels expect of triton-ascend, on stock Triton's interpreter."""

import importlib
from types import SimpleNamespace
from typing import Any

import numpy as np

from ascend_spec.emulator.modules import ImportEdits, lacking
from ascend_spec.emulator.runtime import returning

edits = ImportEdits()


@edits.after("triton")
def _with_ascend_names(triton: Any) -> None:
    language, missing = triton.language, lacking("triton.language")
    for name in ("insert_slice", "extract_slice", "get_element"):
        setattr(language, name, missing(name))
    language.extra.cann = SimpleNamespace(libdevice=SimpleNamespace(isnan=lambda x: x != x))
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
