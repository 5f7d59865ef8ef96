"""Emulates Mooncake's store with a folder, so that the host's own KV pool runs.

`master_server_address` in `mooncake.json` names the folder. Each object is a file, for good.
"""

import ctypes
import hashlib
import os
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from ascend_spec.emulator.modules import add_module

_DONE, _NOT_FOUND = 0, -704

Slices = Sequence[Sequence[int]]  # For each key, the addresses or the sizes of its parts.


def install() -> None:
    add_module("mooncake.store", MooncakeDistributedStore=Store, ReplicateConfig=SimpleNamespace)


class Store:
    """Has Mooncake's methods for whole objects, which return a negative code on failure."""

    def setup(self, *, master_server_addr: str, **others: Any) -> int:
        self._folder = Path(master_server_addr)
        return _DONE

    def close(self) -> int:
        return _DONE

    def batch_is_exist(self, keys: Sequence[str]) -> list[int]:
        return [int(self._file(key).exists()) for key in keys]

    def batch_put_from_multi_buffers(
        self, keys: Sequence[str], addresses: Slices, sizes: Slices, config: Any
    ) -> list[int]:
        """Keeps the first value of each key, as Mooncake does."""
        for key, *parts in zip(keys, addresses, sizes, strict=True):
            with tempfile.NamedTemporaryFile(dir=self._folder, suffix=".part") as file:
                file.writelines(map(ctypes.string_at, *parts))
                file.flush()
                with suppress(FileExistsError):
                    os.link(file.name, self._file(key))
        return [_DONE] * len(keys)

    def batch_get_into_multi_buffers(
        self, keys: Sequence[str], addresses: Slices, sizes: Slices
    ) -> list[int]:
        """Returns the number of bytes that it has read for each key."""
        return [*map(self._read, keys, addresses, sizes)]

    def _read(self, key: str, addresses: Sequence[int], sizes: Sequence[int]) -> int:
        if not self._file(key).exists():
            return _NOT_FOUND
        with self._file(key).open("rb") as file:
            parts = zip(addresses, sizes, strict=True)
            return sum(file.readinto((ctypes.c_ubyte * n).from_address(at)) for at, n in parts)

    def _file(self, key: str) -> Path:
        return self._folder / hashlib.sha256(key.encode()).hexdigest()
