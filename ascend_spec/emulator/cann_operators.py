"""Lists the torch operators that the plugin runs on a device, and what CANN does with each.

The rows are read from CANN's ops-math and ops-nn and from torch_npu's op-plugin, as of August 2026.
None was compared with a device. Those sources say which unit runs an operator, and in which dtype.
They lack most kernels of the 910B and the 310P, so a row without `in_fp32` says only that nothing
there or in the docs speaks against an exact result. The start-up trial checks that on a device.

On both chips an operator first copies each strided input whole (contiguous.cpp).
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

CHIPS = ("910B", "310P")  # A3 chooses as the 910B does.

B, I8, I16, I32, I64 = torch.bool, torch.int8, torch.int16, torch.int32, torch.int64
F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
FLOATS = {F16, BF16, F32}  # A 310P has no bf16, in any row.
NUMBERS = FLOATS | {I32, I64}
ANY = NUMBERS | {B, I8}


class Call(NamedTuple):
    chip: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    dtype: torch.dtype  # That in which the operator works.


@dataclass(frozen=True)
class Row:
    """Describes operators that CANN treats alike. Their in-place and `out` forms are included."""

    operators: str
    dtypes: set[torch.dtype]  # Those that the vector cores take.
    source: str
    not_on_310p: set[torch.dtype] | tuple[()] = ()  # Those of them that a 310P's do not.
    operands: range = range(1)  # The arguments whose common dtype counts; if none, the result's.
    widens_scalars: bool = False  # A Python int makes an integer operator work in int64.
    objection: Callable[[Call], str | None] = lambda call: None  # To a call in one of `dtypes`.
    in_fp32: Callable[[Call], Tensor | None] = lambda call: None  # The result, if it is not exact.


def slow_cast(chip: str, source: torch.dtype, target: torch.dtype) -> bool:
    """Returns whether the AI CPU does this cast, which may be inside an operator (cast.cpp)."""
    slow = chip == "310P" and (source, target) in {(I64, F32), (F32, I64), (F16, I64)}
    return source != target and (slow or not {source, target} <= NUMBERS | {B})


def slow_store(view: Tensor) -> bool:
    """Returns whether the AI CPU writes a result into this view (view_copy.cpp)."""
    levels = [(1, 1)]  # The length and the stride of each, innermost first.
    for size, stride in reversed([*zip(view.shape, view.stride(), strict=True)]):
        if stride == math.prod(levels[-1]):
            levels[-1] = size * levels[-1][0], levels[-1][1]
        elif size > 1:
            levels.append((size, stride))
    return len(levels) > (4 if levels[0][0] >= 32 else 2)


def _axpy(call: Call) -> Tensor | None:
    (left, right), alpha = call.args[:2], call.kwargs.get("alpha", 1)
    if call.dtype == I32 and alpha != 1:
        return left.float() + torch.as_tensor(right).float() * alpha
    if not call.dtype.is_floating_point and isinstance(right, int) and abs(right) > 2**24:
        return left + int(torch.tensor(right, dtype=F32)) * alpha  # Its docs warn of this.
    return None


def _as_floats(operator: Callable[..., Tensor]) -> Callable[[Call], Tensor | None]:
    def result(call: Call) -> Tensor | None:
        if call.dtype.is_floating_point:
            return None
        return operator(*(torch.as_tensor(operand).float() for operand in call.args[:2]))

    return result


def _inexact_bound(call: Call) -> str | None:
    bound = call.args[1]
    if isinstance(bound, float) and not abs(torch.tensor(bound, dtype=call.dtype) - bound) < 2**-23:
        return f"runs in fp64 on the AI CPU, as {bound} is infinite or no number of that dtype"
    return None


def _odd_indices(call: Call) -> str | None:
    indices = [index for index in call.args[1] if index is not None]
    if any(index.dtype == B for index in indices):
        return "syncs, as its index is a mask"
    if len({index.shape for index in indices}) > 1:
        return "runs on the AI CPU, as its indices have unlike shapes"
    if any(index is None for index in call.args[1][-len(indices) :]):
        return "runs on the AI CPU, as its indices are not side by side"
    return None


def _strided_target(call: Call) -> str | None:
    return None if call.args[0].is_contiguous() else "copies the whole strided view out and back"


def _index(call: Call) -> str | None:
    # A smaller copy costs no more than the launch.
    if not call.args[0].is_contiguous() and call.args[0].numel() > 2**20:
        return "copies the whole strided view"
    return _odd_indices(call)


def _gather(call: Call) -> str | None:
    source, dim, index = call.args[:3]
    has_newer_kernel = call.chip == "910B" and call.dtype in FLOATS | {I32}
    is_long = source.shape[dim] * source.itemsize > 190 * 1024 and source.nbytes > 3000 * 1024
    if is_long and index.numel() > 2000 and not has_newer_kernel:
        return "runs on the AI CPU, as it takes over 2,000 entries from long rows"
    return None


def _scatter(call: Call) -> str | None:
    target, dim = call.args[:2]
    if call.chip == "310P":
        if dim % target.ndim != target.ndim - 1:
            return "runs on the AI CPU, as it is not along the last axis"
        if target.ndim != 2 or len(target) < 3 or target.shape[dim] >= 48_000:
            return "runs on the AI CPU, as its rows are long or fewer than three"
    return _strided_target(call)


_NONE, _TWO = range(0), range(2)

# fmt: off
ROWS = (
    # New tensors and copies.
    Row("empty empty_like empty_strided new_empty", ANY | {I16}, "no launch", operands=_NONE),
    Row("zero zeros zeros_like new_zeros", ANY | {torch.uint8}, "zero_op.cpp", operands=_NONE),
    Row("fill full full_like new_full new_ones scalar_tensor", ANY, "fill.cpp", operands=_NONE),
    Row("ones_like", FLOATS, "ones_like.cpp", operands=_NONE),
    # Whether its kernel counts exactly past 2^24, the source does not tell.
    Row("arange", {I32, I64}, "arange.cpp", operands=_NONE),
    Row("_to_copy clone copy", ANY | {I16}, "aclnn_copy.cpp", operands=_NONE),
    Row("cat", ANY, "concat_d.cpp", operands=_NONE),
    Row("stack", ANY, "pack.cpp", operands=_NONE),
    Row("repeat", ANY, "tile.cpp"),
    Row("constant_pad_nd", FLOATS | {B, I32}, "padv3.cpp", not_on_310p={B}),

    # Arithmetic. With an `alpha`, only a sum in int32 goes to Axpy, which works in floats.
    Row("add", NUMBERS, "aclnn_add.cpp, axpy_dag.h", operands=_TWO, in_fp32=_axpy),
    Row("sub rsub", NUMBERS, "aclnn_sub.cpp, aclnn_rsub.cpp, sub.cpp", operands=_TWO),
    Row("mul", NUMBERS, "aclnn_mul.cpp, mul.cpp", operands=_TWO),
    Row("div", FLOATS, "realdiv.cpp", operands=_TWO),
    Row("addcmul", FLOATS, "addcmul.cpp", operands=range(3)),
    # The docs vouch for an integer remainder only up to 2^24. Of the quotient neither they nor the
    # source tell, so it is taken to be no better.
    Row("remainder", NUMBERS, "aclnn_remainder.cpp, floor_mod.cpp", operands=_TWO,
        in_fp32=_as_floats(torch.remainder)),
    Row("floor_divide", {I32, I64}, "aclnn_floor_divide.cpp, floordiv.cpp", not_on_310p={I64},
        operands=_TWO, widens_scalars=True, in_fp32=_as_floats(torch.floor_divide)),
    Row("exp log log1p neg", FLOATS, "exp.cpp, log.cpp, log1p.cpp, neg.cpp"),
    Row("clamp", NUMBERS, "clip_by_value.cpp"),
    Row("maximum minimum", NUMBERS, "maximum.cpp, minimum.cpp", operands=_TWO),
    Row("nan_to_num", FLOATS, "aclnn_nan_to_num.cpp", not_on_310p=FLOATS),  # It has none at all.

    # Bits and flags.
    Row("bitwise_and", {B, I16, I32, I64}, "aclnn_bitwise_and_scalar.cpp, bitwiseand.cpp",
        not_on_310p={I64}, operands=_TWO, widens_scalars=True),
    Row("bitwise_xor", {I32}, "bitwise_xor.cpp", operands=_TWO, widens_scalars=True),
    Row("bitwise_or logical_or", {B}, "aclnn_bitwise_or_tensor.cpp, logical_or.cpp", operands=_TWO),
    Row("bitwise_not logical_not", {B}, "aclnn_bitwise_not.cpp, logical_not.cpp"),
    Row("eq ne lt le", NUMBERS, "equal.cpp, not_equal.cpp, less.cpp, less_equal.cpp",
        operands=_TWO),
    Row("gt ge", NUMBERS | {B}, "aclnn_gt_scalar.cpp, aclnn_ge_scalar.cpp, greater.cpp",
        operands=_TWO, objection=_inexact_bound),
    Row("isnan", FLOATS, "not_equal.cpp"),  # Torch compares the tensor with itself.
    Row("isneginf", FLOATS, "aclnn_isneginf.cpp"),
    Row("where", NUMBERS, "aclnn_s_where.cpp, select.cpp", operands=range(1, 3)),
    Row("masked_fill", FLOATS | {B, I32}, "masked_fill.cpp"),

    # Along an axis.
    Row("sum", FLOATS, "reduce_sum_op.cpp", operands=_NONE),
    Row("cumsum", FLOATS, "cumsum.cpp", operands=_NONE),
    Row("amax", NUMBERS, "reduce_max.cpp", not_on_310p={I64}),
    Row("argmax argmin max", FLOATS, "argmax_v2.cpp, argmin.cpp, aclnn_max_dim.cpp"),
    Row("sort topk", FLOATS, "sort.cpp, topk.cpp"),

    # By index.
    Row("index", ANY, "aclnn_index.cpp", objection=_index),
    Row("gather", NUMBERS | {I8}, "aclnn_gather.cpp, gather_elements.cpp", objection=_gather),
    # The other dtypes, and all on a 310P, leave the vector cores at 100 indices or a tail of 70.
    Row("index_put", ANY - {I64}, "aclnn_index_put_impl.cpp", not_on_310p=ANY,
        objection=lambda call: _odd_indices(call) or _strided_target(call)),
    Row("index_copy", NUMBERS, "aclnn_index_copy.cpp, scatter_update.cpp", not_on_310p={I64},
        objection=_strided_target),
    Row("index_add", FLOATS, "aclnn_index_add.cpp", objection=_strided_target),
    Row("scatter scatter_add", FLOATS | {I32}, "aclnn_scatter.cpp, scatter_elements.cpp",
        objection=_scatter),
)
# fmt: on

BY_OPERATOR = {operator: row for row in ROWS for operator in row.operators.split()}
