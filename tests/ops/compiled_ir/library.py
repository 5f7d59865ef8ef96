"""Stands in for the device library that the IR calls, for all but scalar work."""

import re
from collections.abc import Callable
from functools import cache, partial

import numpy as np

from tests.ops.compiled_ir.memory import BITS, MemRef

_BLOCK_BITS = 256  # Transfers come in blocks of 32 bytes.
_JUNK = 0xA5
_ELEMENTWISE = {
    "abs": np.abs,
    "add": np.add,
    "and": np.bitwise_and,
    "div": np.divide,
    "eq": np.equal,
    "exp": np.exp,
    "ge": np.greater_equal,
    "gt": np.greater,
    "le": np.less_equal,
    "ln": np.log,
    "lt": np.less,
    "max": np.maximum,
    "min": np.minimum,
    "mul": np.multiply,
    "ne": np.not_equal,
    "not": np.invert,
    "or": np.bitwise_or,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "sub": np.subtract,
}
# Devices differ in whether a row's maximum shows NaN. Here it does not, which is the harder case.
_REDUCTIONS = {"max": np.fmax, "min": np.fmin, "sum": np.add}


@cache
def routine(name: str) -> Callable[..., None]:
    """Returns the routine of that name. It takes its inputs, its output, and any scratch space."""
    if match := re.search(r"reduce_(max|min|sum)_(a?ra?)_", name):
        return partial(_reduce, _REDUCTIONS[match[1]], match[2].index("r"))
    for start, known in _BY_START.items():
        if name.startswith(start):
            return known
    if match := re.match(rf"v(?:cmps?_)?({'|'.join(_ELEMENTWISE)})s?_", name):
        operation = _ELEMENTWISE[match[1]]
        return partial(_elementwise, operation, operation.nin)
    raise NotImplementedError(name)


def _elementwise(operation: Callable[..., object], num_inputs: int, *args: object) -> None:
    inputs = [arg.read() if isinstance(arg, MemRef) else arg for arg in args[:num_inputs]]
    _write(operation(*inputs), *args[num_inputs:])


def _reduce(operation: np.ufunc, axis: int, source: MemRef, *rest: object) -> None:
    _write(operation.reduce(source.read(), axis, keepdims=True), *rest)


def _max_with_index(source: MemRef, largest: MemRef, index: MemRef, *_: object) -> None:
    values = source.read()
    largest.write(values.max())
    index.write(values.argmax())


def _write(values: object, output: MemRef, *others: object) -> None:
    """Also spoils the scratch space, so that a plan which keeps a value there is caught."""
    for scratch in others:
        if isinstance(scratch, MemRef) and scratch.element != "i1":
            width = BITS[scratch.element] // 8
            scratch.memory[scratch.offset * width :][: scratch.bits // 8] = _JUNK
    output.write(values)


def _arange(output: MemRef, first: int, *steps: int) -> None:
    output.write(first + sum(map(np.multiply, np.indices(output.sizes), steps)))


def _load(source: MemRef, output: MemRef, mode: int, padding: object, *_: object) -> None:
    output.write(source.read())
    if len(output.sizes) == 1 and (spare := -output.bits % _BLOCK_BITS // BITS[output.element]):
        output.part([*output.sizes], [spare], [1]).write(padding)


_copy = partial(_elementwise, lambda values: values, 1)
_BY_START = {
    "arange": _arange,
    "broadcast": _copy,
    "copy_ubuf": _copy,
    "load_gm": _load,
    "reduce_max_with_index_left_r_": _max_with_index,
    "store_ubuf": _copy,
    "vcast": _copy,
    "vsel": partial(_elementwise, np.where, 3),
}
