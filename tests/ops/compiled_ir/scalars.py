"""Gives each scalar operation its function. Integers are Python's, signed; floats are NumPy's."""

import operator
import re
from collections.abc import Callable

import numpy as np

from tests.ops.compiled_ir.memory import BITS, DTYPES
from tests.ops.compiled_ir.parser import Operation

_ORDERS = operator.lt, operator.le, operator.gt, operator.ge
# By the numbers of MLIR's predicates.
_INTEGER_TESTS = [operator.eq, operator.ne, *_ORDERS, *_ORDERS]
_FIRST_UNSIGNED_TEST = 6
_FLOAT_TESTS = {1: operator.eq, 2: operator.gt, 3: operator.ge, 4: operator.lt, 5: operator.le}
_FLOAT_TESTS |= {13: operator.ne}


def _towards_zero(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


_INTEGERS = {
    "addi": operator.add,
    "andi": operator.and_,
    "divsi": _towards_zero,
    "extsi": int,
    "fptosi": lambda x: int(np.clip(np.nan_to_num(float(x)), -(2**31), 2**31 - 1)),
    "index_cast": int,
    "maxsi": max,
    "minsi": min,
    "muli": operator.mul,
    "ori": operator.or_,
    "remsi": lambda a, b: a - b * _towards_zero(a, b),
    "shli": operator.lshift,
    "shrsi": operator.rshift,
    "subi": operator.sub,
    "trunci": int,
    "xori": operator.xor,
}
_ON_UNSIGNED = {"extui": int, "index_castui": int, "shrui": operator.rshift}
_FLOATS = {
    "absf": abs,
    "addf": operator.add,
    "extf": float,
    "maximumf": np.maximum,
    "minimumf": np.minimum,
    "mulf": operator.mul,
    "sitofp": float,
    "subf": operator.sub,
}


def function_of(operation: Operation) -> Callable[..., object]:
    """Returns the function from the operands of an scalar operation to its result."""
    (dialect, name), result = operation.name.split("."), operation.result_type
    if dialect == "affine":
        return _affine(name, operation)
    if name == "constant":
        value = _constant(operation.find(r"value = ([^ }]+)"), result)
        return lambda: value
    if name == "select":
        return lambda condition, first, second: first if condition else second
    source = operation.operand_type
    if name == "bitcast":
        return lambda x: as_scalar(DTYPES[source](x).view(DTYPES[result]))
    if name in _FLOATS:
        return lambda *args: DTYPES[result](_FLOATS[name](*args))
    if name == "cmpf":
        test = _FLOAT_TESTS[int(operation.find(r"predicate = (\d+)"))]
        return lambda a, b: -int(test(a, b))
    if name == "cmpi":
        predicate = int(operation.find(r"predicate = (\d+)"))
        function, is_unsigned = _INTEGER_TESTS[predicate], predicate >= _FIRST_UNSIGNED_TEST
    else:
        function, is_unsigned = (_INTEGERS | _ON_UNSIGNED)[name], name in _ON_UNSIGNED
    half, modulus = 1 << BITS[result] - 1, 1 << BITS[source]
    if is_unsigned:
        return lambda *args: (function(*(arg % modulus for arg in args)) + half) % (2 * half) - half
    return lambda *args: (function(*args) + half) % (2 * half) - half


def as_scalar(value: np.generic) -> object:
    if isinstance(value, np.bool_):
        return -int(value)
    return int(value) if isinstance(value, np.integer) else value


def _constant(text: str, kind: str) -> object:
    if kind.startswith("i"):
        return int({"true": -1, "false": 0}.get(text, text))
    if not text.startswith("0x"):
        return DTYPES[kind](text)
    bits = int(text, 16) << (16 if kind == "bf16" else 0)
    return (np.uint16 if kind == "f16" else np.uint32)(bits).view(DTYPES[kind])


def _affine(name: str, operation: Operation) -> Callable[..., int]:
    symbols = re.findall(r"\w+", operation.find(r"affine_map<(.*?) ->"))
    terms = operation.find(r"affine_map<.*? -> \((.*?)\)>")
    terms = terms.replace("floordiv", "//").replace("mod", "%")
    return eval(f"lambda {', '.join(symbols)}: {'min' if name == 'min' else 'max'}([{terms}])")
