"""Speeds up the arithmetic of Triton's interpreter, which spends most of its time on types.

The interpreter does the first operation on each pair of types and shapes. If NumPy gives the same
result, it does the later ones alone.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

_NUMBERS, _INTEGERS = ("int32", "int64", "fp32"), ("int32", "int64")
# With the types for which Triton's rule is NumPy's.
_OPERATORS: dict[str, tuple[Callable[..., Any], tuple[str, ...]]] = {
    "add": (np.add, _NUMBERS),
    "sub": (np.subtract, _NUMBERS),
    "mul": (np.multiply, _NUMBERS),
    "truediv": (np.divide, ("fp32",)),
    "and": (np.bitwise_and, (*_INTEGERS, "int1")),
    "or": (np.bitwise_or, (*_INTEGERS, "int1")),
    "xor": (np.bitwise_xor, (*_INTEGERS, "int1")),
    "lt": (np.less, _NUMBERS),
    "le": (np.less_equal, _NUMBERS),
    "gt": (np.greater, _NUMBERS),
    "ge": (np.greater_equal, _NUMBERS),
    "eq": (np.equal, _NUMBERS),
    "ne": (np.not_equal, _NUMBERS),
}


def install(interpreter: Any) -> None:
    """Wraps the operators of tensors. Call it once the interpreter has patched the language."""
    tensor = interpreter.tl.tensor
    for name, (operate, types) in _OPERATORS.items():
        stock = getattr(tensor, f"__{name}__")
        setattr(tensor, f"__{name}__", _with_a_short_cut(interpreter, stock, operate, types))
    _remember_shapes(tensor, interpreter.tl.block_type)


def _with_a_short_cut(
    interpreter: Any, stock: Any, operate: Callable[..., Any], types: tuple[str, ...]
) -> Callable[..., Any]:
    tensor, constexpr = interpreter.tl.tensor, interpreter.tl.constexpr
    # By the operands' types: a function of their data and a result like theirs, or None.
    known: dict[Any, Any] = {}

    def operator(left: Any, right: Any, **options: Any) -> Any:
        if type(right) is constexpr:
            right = right.value
        if type(right) is tensor:
            data, key = right.handle.data, (left.type.name, right.type.name)
        elif type(right) is float or (type(right) is int and -(2**31) <= right < 2**31):
            data, key = right, (left.type.name, type(right))
        else:
            return stock(left, right, **options)
        if short_cut := known.get(key):
            compute, like = short_cut
            handle = interpreter.TensorHandle(compute(left.handle.data, data), like.handle.dtype)
            result = object.__new__(tensor)
            vars(result).update(vars(like), handle=handle)
            return result
        result = stock(left, right, **options)
        if key not in known:
            known[key] = None
            if compute := _in_numpy(operate, types, left, right):
                ours, theirs = compute(left.handle.data, data), result.handle.data
                if ours.dtype == theirs.dtype and np.array_equal(ours, theirs, equal_nan=True):
                    known[key] = compute, result
        return result

    return operator


def _in_numpy(
    operate: Callable[..., Any], types: tuple[str, ...], left: Any, right: Any
) -> Callable[[Any, Any], Any] | None:
    ours, theirs = left.dtype.name, right.dtype.name if hasattr(right, "dtype") else type(right)
    if left.dtype.is_ptr() and operate is np.add and theirs in (*_INTEGERS, int):
        width = max(left.dtype.element_ty.primitive_bitwidth // 8, 1)
        return lambda address, offset: address + width * np.asarray(offset).astype(np.uint64)
    if ours not in types:
        return None
    if theirs == ours or (ours in _INTEGERS and theirs in _INTEGERS):
        return operate
    if (theirs is int and ours != "int1") or (theirs is float and ours == "fp32"):
        scalar = left.handle.data.dtype.type
        return lambda data, number: operate(data, scalar(number))
    return None


def _remember_shapes(tensor: Any, block_type: Any) -> None:
    """Builds the shape of a tensor, and of a block's type, once for each that occurs."""
    new_tensor, new_block = tensor.__init__, block_type.__init__
    known: dict[Any, dict[str, Any]] = {}

    def tensor_init(self: Any, handle: Any, type: Any) -> None:
        if (fields := known.get(type.name)) is None:
            new_tensor(self, handle, type)
            known[type.name] = {"shape": self.shape, "numel": self.numel}
        else:
            vars(self).update(fields, handle=handle, type=type, dtype=type.scalar)

    def block_init(self: Any, element_ty: Any, shape: Any) -> None:
        key = element_ty.name, *(getattr(size, "value", size) for size in shape)
        if (fields := known.get(key)) is None:
            new_block(self, element_ty, shape)
            known[key] = dict(vars(self))
        else:
            vars(self).update(fields)

    tensor.__init__, block_type.__init__ = tensor_init, block_init
