"""Two short cuts for Triton's interpreter, which change no result."""

from typing import Any

import numpy as np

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

    module._patch_lang, module.GridExecutor.__call__ = patch_once, launch_afresh


@edits.after("triton.runtime.interpreter")
def _widen_bfloat16_by_a_shift(module: Any) -> None:
    convert = module._convert_float

    def convert_quickly(values: np.ndarray, source: Any, target: Any, rounding: Any) -> np.ndarray:
        if source == module.tl.bfloat16 and target == module.tl.float32:
            return values.view(np.uint16).astype(np.uint32) << 16
        return convert(values, source, target, rounding)

    module._convert_float = convert_quickly
