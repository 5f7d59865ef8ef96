"""Launches a kernel's binary directly, once Triton has compiled it.

Triton's own launcher classifies every argument and compares every global at each call, which takes
longer than most of these kernels run.
"""

import inspect
from collections.abc import Callable, Hashable
from operator import attrgetter
from struct import Struct
from struct import error as StructError
from typing import Any

from torch import Tensor

from ascend_spec.ops.triton_backend.arguments import Args


class Launcher:
    """Keeps a binary for each kernel and each set of argument types that it has met."""

    def __init__(self, direct: bool = True) -> None:
        """Leaves every launch to Triton, unless `direct`."""
        self._direct = direct
        self._binaries: dict[Callable[..., None], _Binaries] = {}

    def __call__(self, kernel: Any, programs: int, args: Args) -> None:
        """Launches `kernel` on a grid of `programs`, with the fields that its parameters name."""
        binaries = self._binaries.get(kernel.fn)
        if binaries is None:
            binaries = self._binaries[kernel.fn] = _Binaries(kernel, args)
        key = binaries.key_of(args)
        if known := binaries.by_key.get(key):
            binary, values_of = known
            binary[programs, 1, 1](*values_of(args))
            return
        binary = kernel[programs,](*(getattr(args, name) for name in binaries.parameters))
        if self._direct and binary is not None:  # The interpreter has none.
            # Triton 3.2 leaves the compile-time constants out of this, and later releases do not.
            binaries.by_key[key] = binary, attrgetter(*binary.src.signature)


class _Binaries:
    """Holds the binaries of one kernel, by the key that their arguments give."""

    def __init__(self, kernel: Any, args: Args) -> None:
        self.by_key: dict[Hashable, tuple[Any, Callable[[Args], Any]]] = {}
        self.parameters = list(inspect.signature(kernel.fn).parameters)
        constants = [name for name in self.parameters if name.isupper()]
        tensors = [name for name in self.parameters if isinstance(getattr(args, name), Tensor)]
        integers = [name for name in self.parameters if name not in constants + tensors]
        self._dtypes_and_constants = attrgetter(*(f"{name}.dtype" for name in tensors), *constants)
        self._integers = attrgetter(*integers)
        self._pack_as_int32 = Struct(f"={len(integers)}i").pack

    def key_of(self, args: Args) -> Hashable:
        """Returns all that Triton compiles for: dtypes, constants, and the integers' types.

        Values and alignments play no part, because `common.kernel` switches that off.
        """
        key, integers = self._dtypes_and_constants(args), self._integers(args)
        try:
            self._pack_as_int32(*integers)  # The quickest test that all fit, as they mostly do.
        except StructError:
            return key, tuple(map(_integer_type, integers))
        return key


def _integer_type(value: int) -> str:
    """Returns the type that Triton gives an integer argument."""
    return "i32" if -(2**31) <= value < 2**31 else "i64" if value < 2**63 else "u64"
