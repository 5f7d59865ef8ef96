"""Patches Triton's interpreter, mostly with short cuts. None changes a result."""

import functools
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np

from ascend_spec.emulator import graphs, triton_arithmetic
from ascend_spec.emulator.modules import ImportEdits, do_nothing

edits = ImportEdits()


@edits.after("triton.runtime.interpreter")
def _patch_the_language_once(module: Any) -> None:
    """Makes the interpreter patch the language only once.

    It would do so for every call of a function, at a hundred times the call's cost.
    """
    patch = module._patch_lang
    patched: set[tuple[bool, bool]] = set()

    @functools.cache
    def patch_for_good(function: Any) -> Any:
        visible = set(map(id, function.__globals__.values()))
        if (languages := (id(module.tl) in visible, id(module.tl.core) in visible)) not in patched:
            patch(function)
            if not patched:
                triton_arithmetic.install(module)
            patched.add(languages)
        return SimpleNamespace(restore=do_nothing)

    module._patch_lang = patch_for_good


@edits.after("triton.runtime.interpreter")
def _launch_as_a_device(module: Any) -> None:
    """Makes the interpreter launch kernels as a device does.

    It neither warns of infinities nor looks for overflow, and graphs record its launches.
    """
    builder, launch = module.interpreter_builder, module.GridExecutor.__call__
    builder.options = replace(builder.options, sanitize_overflow=False)
    module.GridExecutor.__call__ = graphs.kernel(np.errstate(all="ignore")(launch))


@edits.after("triton.runtime.interpreter")
def _widen_bfloat16_by_a_shift(module: Any) -> None:
    convert = module._convert_float

    def convert_quickly(values: np.ndarray, source: Any, target: Any, rounding: Any) -> np.ndarray:
        if source == module.tl.bfloat16 and target == module.tl.float32:
            return values.view(np.uint16).astype(np.uint32) << 16
        return convert(values, source, target, rounding)

    module._convert_float = convert_quickly


@edits.after("triton.runtime.interpreter")
def _remember_numpy_types(module: Any) -> None:
    """Caches the NumPy types: the interpreter would build a table of all for every operation."""
    look_up = module._get_np_dtype
    by_name = functools.cache(lambda name: look_up(module.tl.dtype(name)))

    def numpy_type(dtype: Any) -> np.dtype:
        scalar = dtype.scalar
        return look_up(scalar) if scalar.is_ptr() else by_name(scalar.name)

    module._get_np_dtype = numpy_type
