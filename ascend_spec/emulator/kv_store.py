"""Emulates the stores of Mooncake and MemCache with a folder, so that the host's own KV pool runs.

Each object is a file, and none is evicted. Their methods return a negative code on failure.
"""

import ctypes
import hashlib
import os
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import compress
from operator import not_
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from ascend_spec.emulator.modules import add_module, do_nothing
from ascend_spec.emulator.runtime import returning

_DONE, _NOT_FOUND, _EXISTS = 0, -704, -705
_OBJECT_SPAN = 1 << 28  # An address in MemCache is an object's number times this, and an offset.
_TO_THE_STORE, _FROM_THE_STORE = 0, 1

Slices = Sequence[Sequence[int]]  # For each key, the addresses or the sizes of its parts.


def install() -> None:
    add_module("mooncake.store", MooncakeDistributedStore=Mooncake, ReplicateConfig=SimpleNamespace)
    add_module("memcache_hybrid", DistributedObjectStore=MemCache, ReplicateConfig=SimpleNamespace)


def _number_of(key: str) -> int:
    return int.from_bytes(hashlib.sha256(key.encode()).digest()[:4], "big")


def _memory(address: int, size: int) -> Any:
    return (ctypes.c_ubyte * size).from_address(address)


def _copy(direction: int, path: Path, addresses: Any, sizes: Any, offsets: Any) -> int:
    """Copies ranges of one object, and returns the number of bytes."""
    with path.open("r+b") as file:
        copy = file.write if direction == _TO_THE_STORE else file.readinto
        for address, size, offset in zip(addresses, sizes, offsets, strict=True):
            file.seek(offset)
            copy(_memory(int(address), int(size)))
    return sum(sizes)


class _Folder:
    _folder: Path
    close = returning(_DONE)

    def batch_is_exist(self, keys: Sequence[str]) -> list[int]:
        return [int(self._file(key).exists()) for key in keys]

    def _put(self, keys: Sequence[str], addresses: Slices, sizes: Slices, *how: Any) -> list[int]:
        """Keeps the first value of each key, as both stores do."""
        for key, *parts in zip(keys, addresses, sizes, strict=True):
            with tempfile.NamedTemporaryFile(dir=self._folder, suffix=".part") as file:
                file.writelines(map(ctypes.string_at, *parts))
                file.flush()
                with suppress(FileExistsError):
                    os.link(file.name, self._file(key))
        return [_DONE] * len(keys)

    def _read(self, key: str, addresses: Sequence[int], sizes: Sequence[int]) -> int:
        if not self._file(key).exists():
            return _NOT_FOUND
        with self._file(key).open("rb") as file:
            return sum(map(file.readinto, map(_memory, addresses, sizes)))

    def _lease(self, keys: Sequence[str], *how_long: int) -> list[int]:
        return [_DONE if exists else _NOT_FOUND for exists in self.batch_is_exist(keys)]

    def _file(self, key: str) -> Path:
        return self._folder / hashlib.sha256(key.encode()).hexdigest()


class Mooncake(_Folder):
    """`master_server_address` in `mooncake.json` names the folder."""

    batch_put_from_multi_buffers = _Folder._put
    batch_get_session_start, batch_get_session_end = _Folder._lease, returning(_DONE)

    def setup(self, *, master_server_addr: str, **others: Any) -> int:
        self._folder = Path(master_server_addr)
        return _DONE

    def batch_get_into_multi_buffers(
        self, keys: Sequence[str], addresses: Slices, sizes: Slices
    ) -> list[int]:
        """Returns the number of bytes that it has read for each key."""
        return [*map(self._read, keys, addresses, sizes)]

    def batch_put_session_start(self, keys: Sequence[str], *how: Any) -> list[int]:
        """Refuses a key that is stored or being written. No reader finds it before the end."""
        taken = [self._file(key).exists() or self._open(key).exists() for key in keys]
        for key in compress(keys, map(not_, taken)):
            self._open(key).touch()
        return [_EXISTS if is_taken else _DONE for is_taken in taken]

    def batch_put_from_multi_buffer_ranges(self, keys: Sequence[str], *ranges: Slices) -> list[int]:
        return [*map(partial(_copy, _TO_THE_STORE), map(self._open, keys), *ranges)]

    def batch_put_session_end(self, keys: Sequence[str]) -> list[int]:
        for key in keys:
            self._open(key).rename(self._file(key))
        return [_DONE] * len(keys)

    def batch_put_session_revoke(self, keys: Sequence[str]) -> list[int]:
        for key in keys:
            self._open(key).unlink()
        return [_DONE] * len(keys)

    def batch_get_into_multi_buffer_ranges(self, keys: Sequence[str], *ranges: Slices) -> list[int]:
        return [*map(partial(_copy, _FROM_THE_STORE), map(self._file, keys), *ranges)]

    def _open(self, key: str) -> Path:
        return self._file(key).with_suffix(".open")


class MemCache(_Folder):
    """Also has objects that are written in parts. The folder is that of its config file."""

    batch_put_from_layers, batch_add_lease = _Folder._put, _Folder._lease
    register_buffer, batch_remove_lease = do_nothing, returning(_DONE)

    def init(self, device_id: int, init_bm: bool) -> int:
        self._folder = Path(os.environ["MMC_LOCAL_CONFIG_PATH"]).parent
        return _DONE

    def batch_get_into_layers(
        self, keys: Sequence[str], addresses: Slices, sizes: Slices, direction: int
    ) -> list[int]:
        return [min(count, _DONE) for count in map(self._read, keys, addresses, sizes)]

    def batch_alloc(self, keys: Sequence[str], sizes: Sequence[int], *how: Any) -> list[int]:
        """Returns each object's address. No reader finds it until `batch_write_finish`."""
        for key, size in zip(keys, sizes, strict=True):
            with self._parts(_number_of(key)).open("ab") as file:
                file.truncate(size)
        return [_number_of(key) * _OBJECT_SPAN for key in keys]

    def batch_copy(self, places: Any, addresses: Any, sizes: Any, direction: int, *how: int) -> int:
        for place, address, size in zip(places, addresses, sizes, strict=True):
            number, offset = divmod(int(place), _OBJECT_SPAN)
            _copy(direction, self._parts(number), [address], [size], [offset])
        return _DONE

    def batch_write_finish(self, keys: Sequence[str], results: Sequence[int]) -> list[int]:
        """Publishes each object whose write has succeeded."""
        for key, result in zip(keys, results, strict=True):
            if result == _DONE:
                self._file(key).touch()
        return [_DONE] * len(keys)

    def batch_get_key_info(self, keys: Sequence[str]) -> list[Any]:
        return [
            SimpleNamespace(
                size=returning(exists and self._parts(_number_of(key)).stat().st_size),
                gva_list=returning([_number_of(key) * _OBJECT_SPAN] if exists else []),
                type_list=list,  # It is on no SSD.
            )
            for key, exists in zip(keys, self.batch_is_exist(keys), strict=True)
        ]

    def _parts(self, number: int) -> Path:
        return self._folder / str(number)
