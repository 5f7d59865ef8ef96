"""Executes a kernel's final IR as one vector core would, and counts its work."""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from functools import partial

import numpy as np

from tests.ops.compiled_ir import library, scalars
from tests.ops.compiled_ir.memory import DeviceFault, MemRef, dense_strides, shape_of
from tests.ops.compiled_ir.parser import Block, Operation, parse_kernel

BUFFER_BYTES = 192 << 10
_REPEAT_BITS = 2048  # What the vector unit takes at once.
_COUNTED_TWICE = ("vdiv", "vexp", "vln")
_DYNAMIC = -(2**63)
_NO_EFFECT = ("hivm.hir.pipe_barrier", "hivm.hir.set_mask_norm", "annotation.mark")
_SCALAR = ("arith.", "affine.", "math.", "memref.load", "memref.store")
_ENDS = ("scf.yield", "scf.condition", "func.return")
_JUNK = np.random.default_rng(0).integers(256, size=BUFFER_BYTES, dtype=np.uint8)


class Core:
    """Holds one kernel, and the state of the core that runs it."""

    def __init__(self, text: str, is_ours: bool) -> None:
        body, self._is_ours = parse_kernel(text), is_ours
        self.parameter_types = list(body.arguments.values())
        self._buffer, self._values = np.empty_like(_JUNK), {}
        self._body = self._prepare(body)

    def run(self, program: int, arguments: list[object]) -> Counter[str]:
        """Runs one program of the grid, and returns its counts."""
        self._program, self._counts, self._buffer[:] = program, Counter(), _JUNK
        self._flags: dict[object, deque[int]] = defaultdict(deque)
        self._waited_for: Counter[str] = Counter()  # The repeats that each pipe knows to be done.
        with np.errstate(all="ignore"):
            self._body(*arguments)
        if left := [flag for flag, pending in self._flags.items() if pending]:
            raise DeviceFault(f"flags are left set for the next kernel: {left}")
        return self._counts

    def _prepare(self, block: Block) -> Callable[..., list[object]]:
        """Returns a function from the block's arguments to the operands of its last operation."""
        values, names = self._values, list(block.arguments)
        steps = [
            (self._function_of(operation), operation.operands, operation.results)
            for operation in block.operations
            if operation.name not in _NO_EFFECT + _ENDS
        ]
        num_scalar = sum(operation.name.startswith(_SCALAR) for operation in block.operations)
        outputs = block.operations[-1].operands if block.operations else []

        def run(*arguments: object) -> list[object]:
            self._counts["scalar operations"] += num_scalar
            values.update(zip(names, arguments, strict=True))
            for function, operands, results in steps:
                found = function(*[values[name] for name in operands])
                if isinstance(found, list):
                    values.update(zip(results, found, strict=True))
                elif results:
                    values[results[0]] = found
            return [values[name] for name in outputs]

        return run

    def _function_of(self, operation: Operation) -> Callable[..., object]:
        name = operation.name
        if name.startswith(("arith.", "affine.", "math.")):
            return scalars.function_of(operation)
        if name.startswith("scf."):
            return partial(_CONTROL[name], *map(self._prepare, operation.blocks))
        if name in _VIEWS:
            return _VIEWS[name](operation)
        if name.endswith("_flag"):
            pipes = [operation.find(rf"{end}_pipe = #hivm.pipe<(\w+)") for end in ("set", "wait")]
            event = [int(operation.find(r"EVENT_ID(\d+)"))] if not operation.operands else []
            return partial(self._set_flag if "set" in name else self._wait_flag, *pipes, *event)
        if name == "func.call":
            return partial(self._call, operation.find(r"@(\w+)"))
        if name == "hivm.hir.pointer_cast":
            sizes, element = shape_of(operation.result_type)
            return lambda at: MemRef(self._buffer[at:], element, 0, sizes, dense_strides(sizes))
        return {
            "hivm.hir.get_block_idx": lambda: self._program,
            "memref.load": self._load_scalar,
            "memref.store": lambda value, memref, *indices: memref.at([*indices]).write(value),
        }[name]

    def _load_scalar(self, memref: MemRef, *indices: int) -> object:
        try:
            return scalars.as_scalar(memref.at([*indices]).read()[0])
        except DeviceFault:
            if self._is_ours:
                raise
            return 0  # The compiler drops the mask of a scalar load, which the host's kernels use.

    def _call(self, name: str, *args: object) -> None:
        library.routine(name)(*args)
        counts = self._counts
        if "_gm_" not in name:
            widest = max(arg.bits for arg in args if isinstance(arg, MemRef))
            repeats = math.ceil(widest / _REPEAT_BITS)
            counts["repeats"] += 2 * repeats if name.startswith(_COUNTED_TWICE) else repeats
            return
        counts["bytes"] += args[0].bits // 8
        # A load overlaps arithmetic if it need not wait for as much as one pass over its own size.
        done = max(self._waited_for["PIPE_MTE2"], self._waited_for["PIPE_S"])
        if name.startswith("load") and (counts["repeats"] - done) * _REPEAT_BITS >= args[0].bits:
            counts["overlapped bytes"] += args[0].bits // 8

    def _set_flag(self, source: str, waiter: str, event: int) -> None:
        done = self._counts["repeats"] if source == "PIPE_V" else self._waited_for[source]
        self._flags[source, waiter, event].append(done)

    def _wait_flag(self, source: str, waiter: str, event: int) -> None:
        if not (pending := self._flags[source, waiter, event]):
            raise DeviceFault(f"{waiter} would wait for ever for flag {event} of {source}")
        self._waited_for[waiter] = max(self._waited_for[waiter], pending.popleft())


def _for(body: Callable, start: int, end: int, step: int, *carried: object) -> list[object]:
    for index in range(start, end, step):
        carried = body(index, *carried)
    return list(carried)


def _while(test: Callable, body: Callable, *carried: object) -> list[object]:
    while (tested := test(*carried))[0]:
        carried = body(*tested[1:])
    return tested[1:]


_CONTROL = {
    "scf.for": _for,
    "scf.if": lambda then, otherwise, condition: then() if condition else otherwise(),
    "scf.while": _while,
}


def _window(operation: Operation) -> Callable[..., MemRef]:
    """Returns the view of a `subview`, which is relative, or a `reinterpret_cast`, which is not."""
    static = [operation.integers(f"static_{part}") for part in ("offsets", "sizes", "strides")]
    rank = len(shape_of(operation.result_type)[0])

    def view(base: MemRef, *dynamic: int) -> MemRef:
        given = iter(dynamic)
        starts, sizes, steps = ([next(given) if n == _DYNAMIC else n for n in ns] for ns in static)
        if operation.name == "memref.reinterpret_cast":
            return base._replace(offset=starts[0], sizes=tuple(sizes), strides=tuple(steps))
        part = base.part(starts, sizes, steps)
        axes = list(zip(part.sizes, part.strides, strict=True))
        while len(axes) > rank:  # The result's type has left out an axis of one element.
            axes.remove(next(axis for axis in axes if axis[0] == 1))
        return part._replace(sizes=tuple(n for n, _ in axes), strides=tuple(n for _, n in axes))

    return view


def _groups(operation: Operation) -> list[slice]:
    groups = eval(operation.find(r"reassociation = (\[\[.*?]])"))
    return [slice(group[0], group[-1] + 1) for group in groups]


def _collapsed(operation: Operation) -> Callable[..., MemRef]:
    groups = _groups(operation)

    def view(base: MemRef) -> MemRef:
        axes = [list(zip(base.sizes[group], base.strides[group], strict=True)) for group in groups]
        strides = (min((step for size, step in group if size > 1), default=1) for group in axes)
        sizes = (math.prod(base.sizes[group]) for group in groups)
        return base._replace(sizes=tuple(sizes), strides=tuple(strides))

    return view


def _expanded(operation: Operation) -> Callable[..., MemRef]:
    groups, sizes = _groups(operation), tuple(operation.integers("static_output_shape"))

    def view(base: MemRef) -> MemRef:
        strides = map(dense_strides, (sizes[group] for group in groups), base.strides)
        return base._replace(sizes=sizes, strides=sum(strides, ()))

    return view


def _retyped(operation: Operation) -> Callable[..., MemRef]:
    return partial(MemRef._replace, element=shape_of(operation.result_type)[1])


_VIEWS = {
    "hivm.hir.bitcast": _retyped,
    "memref.cast": lambda operation: lambda base: base,
    "memref.collapse_shape": _collapsed,
    "memref.expand_shape": _expanded,
    "memref.reinterpret_cast": _window,
    "memref.subview": _window,
}
