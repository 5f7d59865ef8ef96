"""Holds the plugin's own torch operators to what CANN does with them.

An integer result that a device works out in fp32 comes out so here. An operator raises if
`cann_operators` lacks it, or if it would leave the vector cores or copy a whole view.
"""

import functools
import inspect
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

from ascend_spec.emulator import graphs, runtime
from ascend_spec.emulator.cann_operators import BY_OPERATOR, CHIPS, Call, Row, slow_cast, slow_store

# Packages, modules and functions whose tensors lie in the CPU's memory, which here all seem to.
_LET_OFF = (
    "ascend_spec.sampling.batch.",
    "ascend_spec.sampling.checks.",
    "ascend_spec.hosts.scheduler.",
    "ascend_spec.hosts.v1.rank_lengths.",
    "ascend_spec.hosts.v1.sampling_metadata.",  # Outside an engine, it waits for the device.
    "ascend_spec.hosts.v2.rank_lengths.",
    "ascend_spec.hosts.worker.device.of_all_ranks.",
    "ascend_spec.hosts.worker.votes.",
    "ascend_spec.trial.warmup.__init__.",
    "ascend_spec.trial.warmup._edits.",
    # These are no part of a step.
    "ascend_spec.hosts.v1.standalone.",
    "ascend_spec.hosts.v2.standalone.",
    "ascend_spec.tools.",
    "ascend_spec.trial.contests.",
    "ascend_spec.trial.workloads.",
    "ascend_spec.emulator.",
)
_REPLAY = f"{graphs.__name__}.run."
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_COMPOSITE = torch.DispatchKey.CompositeImplicitAutograd

_chip: ContextVar[str | None] = ContextVar("chip", default=None)
# The calls in graphs that a device works out in fp32. No frame of the plugin's is in a replay.
_captured: set[tuple[Any, int]] = set()


class UnfitForTheDevice(RuntimeError):
    """Says that the plugin has run an operator that a device would refuse, or be slow at."""


@contextmanager
def as_on_the_device(chip: str = "910B") -> Iterator[None]:
    """Runs the plugin's operators in this thread as that chip would. It may be nested."""
    if chip not in CHIPS:
        raise ValueError(f"chip must be one of {CHIPS}, got {chip!r}")
    is_on = any(isinstance(mode, _Strict) for mode in _get_current_dispatch_mode_stack())
    with _as_on(chip), nullcontext() if is_on else _Strict():
        yield


def as_on_the_cpu() -> AbstractContextManager[None]:
    """Suspends `as_on_the_device`."""
    return _as_on(None)


@contextmanager
def _as_on(chip: str | None) -> Iterator[None]:
    token = _chip.set(chip)
    try:
        yield
    finally:
        _chip.reset(token)


class _Strict(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, chip = kwargs or {}, _chip.get()
        if chip is None or not _launches(func):
            return func(*args, **kwargs)
        if not _is_the_plugins(func, args, _caller()):
            return func(*args, **kwargs)
        if func.has_kernel_for_dispatch_key(_COMPOSITE):
            with self:  # In inference mode, torch has not yet taken it apart.
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        if (row := BY_OPERATOR.get(func.overloadpacket.__name__.removesuffix("_"))) is None:
            raise UnfitForTheDevice(f"{func} has no row in emulator/cann_operators.py")
        return _run(func, row, chip, args, kwargs)


def _run(func: Any, row: Row, chip: str, args: Any, kwargs: dict[str, Any]) -> Any:
    def check(problem: str | None) -> None:
        if problem:
            raise UnfitForTheDevice(f"on a {chip}, {func} {problem} ({row.source})")

    if not row.operands:
        result = func(*args, **kwargs)
        check(_problem(func, row, Call(chip, args, kwargs, result.dtype)))
        return result
    call = Call(chip, args, kwargs, _common_dtype([args[at] for at in row.operands], row))
    check(_problem(func, row, call))
    rounded = row.in_fp32(call)  # Before an operand is overwritten.
    result = func(*args, **kwargs)
    if rounded is None:
        return result
    if graphs.is_current_stream_capturing():
        _captured.add((func, args[0].data_ptr()))
    if rounded.is_floating_point():
        limits = torch.iinfo(call.dtype)
        rounded = rounded.double().clamp(limits.min, limits.max)
    return result.copy_(rounded)


def _problem(func: Any, row: Row, call: Call) -> str | None:
    chip, args, kwargs, dtype = call
    lacking = {torch.bfloat16, *row.not_on_310p} if chip == "310P" else set()
    if dtype not in row.dtypes - lacking:
        return f"in {dtype} is not known to run on the vector cores"
    name, out = func.overloadpacket.__name__, kwargs.get("out")
    inputs = [args[at] for at in row.operands]
    if name in ("_to_copy", "copy_", "sum", "cumsum"):
        inputs = [args[name == "copy_"]]
    casts = [(given.dtype, dtype) for given in inputs if isinstance(given, Tensor)]
    if out is not None and name not in _COMPARISONS:
        casts.append((dtype, out.dtype))
    for source, target in casts:
        if slow_cast(chip, source, target):
            return f"casts {source} to {target} on the AI CPU"
    written = args[0] if name.endswith("_") else out
    if objection := row.objection(call):
        return objection
    return "writes this view on the AI CPU" if written is not None and slow_store(written) else None


def _common_dtype(operands: list[Any], row: Row) -> torch.dtype:
    tensors = [operand.dtype for operand in operands if isinstance(operand, Tensor)]
    dtype = functools.reduce(torch.promote_types, tensors)
    if dtype.is_floating_point or len(tensors) == len(operands):
        return dtype
    if any(isinstance(operand, float) for operand in operands):
        return torch.float32
    return torch.int64 if row.widens_scalars or dtype == torch.bool else dtype


@functools.cache
def _launches(func: Any) -> bool:
    """Returns False for a view, and for what is not CANN's, such as a collective."""
    if not isinstance(func, torch._ops.OpOverload) or func.namespace != "aten":
        return False
    if torch.Tag.inplace_view in func.tags:
        return False
    if func.has_kernel_for_dispatch_key(_COMPOSITE):
        return True  # Such as `to` or `reshape`, which may copy.
    return not (func.is_view or func is torch.ops.aten._unsafe_view.default)


def _caller() -> str:
    """Returns "module.function." for the code that has called torch."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        module, function = frame.f_globals.get("__name__") or "", frame.f_code.co_name
        is_torch = module.partition(".")[0] == "torch" and not module.startswith("torch.nn.modules")
        if not (is_torch or module == runtime.__name__ or function == "__torch_dispatch__"):
            return f"{module}.{function}."
    return ""


def _is_the_plugins(func: Any, args: Any, caller: str) -> bool:
    if caller == _REPLAY and args and isinstance(args[0], Tensor):
        return (func, args[0].data_ptr()) in _captured
    return caller.startswith("ascend_spec.") and not caller.startswith(_LET_OFF)
