"""Views bytes as the IR's typed arrays, and checks every access against their bounds."""

import math
import re
from functools import cache
from typing import NamedTuple

import numpy as np

BITS = {"i1": 1, "i8": 8, "i16": 16, "i32": 32, "i64": 64, "index": 64}
BITS |= {"bf16": 16, "f16": 16, "f32": 32}
DTYPES = {"i1": np.bool_, "i8": np.int8, "i16": np.int16, "i32": np.int32, "i64": np.int64}
DTYPES |= {"index": np.int64, "bf16": np.float32, "f16": np.float16, "f32": np.float32}


class DeviceFault(Exception):
    """Stands for what would stop or hang a real core."""


class MemRef(NamedTuple):
    memory: np.ndarray  # The bytes that it may touch.
    element: str
    offset: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def bits(self) -> int:
        return math.prod(self.sizes) * BITS[self.element]

    def read(self) -> np.ndarray:
        """Returns a copy of the values. NumPy has no bf16, so those come as fp32."""
        if self.element == "i1":
            return self._among(np.unpackbits(self.memory, count=self._end(), bitorder="little")) > 0
        if self.element == "bf16":
            return (self._typed(np.uint16).astype(np.uint32) << 16).view(np.float32)
        return self._typed(DTYPES[self.element]).copy()

    def write(self, values: object) -> None:
        if self.element == "i1":
            size = -(-self._end() // 8)
            bits = np.unpackbits(self.memory[:size], bitorder="little")
            self._among(bits)[...] = np.asarray(values) != 0
            self.memory[:size] = np.packbits(bits, bitorder="little")
        elif self.element == "bf16":
            wide = np.asarray(values, np.float32).view(np.uint32)
            self._typed(np.uint16)[...] = (wide + 0x7FFF + (wide >> 16 & 1)) >> 16
        else:
            self._typed(DTYPES[self.element])[...] = values

    def at(self, indices: list[int]) -> "MemRef":
        if not all(0 <= index < size for index, size in zip(indices, self.sizes, strict=True)):
            raise DeviceFault(f"index {indices} is out of bounds of {self.sizes}")
        return self.part(indices, [1], None)

    def part(self, starts: list[int], sizes: list[int], steps: list[int] | None) -> "MemRef":
        offset = self.offset + sum(map(int.__mul__, starts, self.strides))
        strides = tuple(map(int.__mul__, steps, self.strides)) if steps else (1,)
        return MemRef(self.memory, self.element, offset, tuple(sizes), strides)

    def _end(self) -> int:
        """Returns the offset after its last element."""
        if 0 in self.sizes:
            return 0
        steps = zip(self.sizes, self.strides, strict=True)
        end = self.offset + sum((size - 1) * stride for size, stride in steps) + 1
        if self.offset < 0 or end * BITS[self.element] > 8 * len(self.memory):
            room = 8 * len(self.memory) // BITS[self.element]
            raise DeviceFault(f"elements {self.offset} to {end} are out of bounds of {room}")
        return end

    def _typed(self, dtype: type) -> np.ndarray:
        return self._among(self.memory[: self._end() * BITS[self.element] // 8].view(dtype))

    def _among(self, flat: np.ndarray) -> np.ndarray:
        if 0 in self.sizes:
            return np.empty(self.sizes, flat.dtype)
        strides = [stride * flat.itemsize for stride in self.strides]
        return np.ndarray(self.sizes, flat.dtype, flat, self.offset * flat.itemsize, strides)


@cache
def shape_of(memref_type: str) -> tuple[tuple[int, ...], str]:
    """Returns a memref type's sizes, with -1 for any that it leaves open, and its element type."""
    sizes, element = re.match(r"memref<((?:[\d?]+x)*)(\w+)", memref_type).groups()
    return tuple(int(size.replace("?", "-1")) for size in sizes.split("x")[:-1]), element


def dense_strides(sizes: tuple[int, ...], innermost: int = 1) -> tuple[int, ...]:
    return tuple(innermost * math.prod(sizes[axis + 1 :]) for axis in range(len(sizes)))
