"""Short cuts for Triton's interpreter, which change no result."""

import functools
from typing import Any

import numpy as np

from ascend_spec.emulator import graphs
from ascend_spec.emulator.modules import ImportEdits

edits = ImportEdits()


@edits.after("triton.runtime.interpreter")
def _patch_the_language_once_a_launch(module: Any) -> None:
    """It would do so for every call of a device function, at a hundred times the call's cost."""
    patch, launch = module._patch_lang, module.GridExecutor.__call__
    patched: set[tuple[bool, bool]] = set()
    languages: dict[Any, tuple[bool, bool]] = {}

    def patch_once(function: Any) -> Any:
        if function not in languages:
            visible = set(map(id, function.__globals__.values()))
            languages[function] = (id(module.tl) in visible, id(module.tl.core) in visible)
        if languages[function] in patched:
            return None
        patched.add(languages[function])
        return patch(function)

    def launch_afresh(*args: Any, **kwargs: Any) -> Any:
        patched.clear()
        with np.errstate(all="ignore"):  # A device does not warn of infinities either.
            return launch(*args, **kwargs)

    module._patch_lang, module.GridExecutor.__call__ = patch_once, graphs.kernel(launch_afresh)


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
    """It would build a table of all types for every operation."""
    look_up = module._get_np_dtype
    by_name = functools.cache(lambda name: look_up(module.tl.dtype(name)))

    def numpy_type(own: Any) -> np.dtype:
        scalar = own.scalar
        return look_up(scalar) if scalar.is_ptr() else by_name(scalar.name)

    module._get_np_dtype = numpy_type
