"""Emulates Mooncake's transfer engine on loopback, so that the host's own KV connectors run.

An engine lets its peers read and write the memory that it has registered, and no other.
"""

import ctypes
import json
import threading
from collections.abc import Sequence
from multiprocessing.connection import Client, Connection, Listener
from typing import Any

from ascend_spec.emulator.modules import add_module

_LOOPBACK, _DONE, _FAILED = "127.0.0.1", 0, -1


def install() -> None:
    add_module("mooncake")
    add_module("mooncake.engine", TransferEngine=TransferEngine)


class TransferEngine:
    """Has Mooncake's methods, which return 0 or a negative code. A session is `host:port`."""

    def initialize(self, hostname: str, metadata_server: str, protocol: str, device: str) -> int:
        self._sizes: dict[int, int] = {}  # Of the registered regions, by their address.
        self._listener = Listener((_LOOPBACK, 0), backlog=64)
        threading.Thread(target=self._serve, daemon=True).start()
        return _DONE

    def get_engine(self) -> "TransferEngine":
        return self

    def get_rpc_port(self) -> int:
        return int(self._listener.address[1])

    def register_memory(self, address: int, size: int) -> int:
        self._sizes[address] = size
        return _DONE

    def unregister_memory(self, address: int) -> int:
        return _FAILED if self._sizes.pop(address, None) is None else _DONE

    def batch_transfer_sync_read(
        self, session: str, local: Sequence[int], remote: Sequence[int], sizes: Sequence[int]
    ) -> int:
        return self._transfer(session, local, remote, sizes, is_write=False)

    def batch_transfer_sync_write(
        self, session: str, local: Sequence[int], remote: Sequence[int], sizes: Sequence[int]
    ) -> int:
        return self._transfer(session, local, remote, sizes, is_write=True)

    def _transfer(
        self,
        session: str,
        local: Sequence[int],
        remote: Sequence[int],
        sizes: Sequence[int],
        is_write: bool,
    ) -> int:
        try:
            spans = self._spans(local, sizes)
            with Client((_LOOPBACK, int(session.rpartition(":")[2]))) as peer:
                peer.send_bytes(json.dumps([is_write, remote, sizes], default=int).encode())
                _copy(peer, spans, is_sending=is_write)
                peer.recv_bytes()  # The peer has finished too.
        except (OSError, EOFError, LookupError):
            return _FAILED
        return _DONE

    def _serve(self) -> None:
        while True:
            with self._listener.accept() as peer:
                try:
                    is_write, addresses, sizes = json.loads(peer.recv_bytes())
                    _copy(peer, self._spans(addresses, sizes), is_sending=not is_write)
                    peer.send_bytes(b"")
                except (OSError, EOFError, LookupError):
                    continue  # The closed connection fails the peer's call.

    def _spans(self, addresses: Sequence[int], sizes: Sequence[int]) -> list[Any]:
        spans = list(zip(map(int, addresses), map(int, sizes), strict=True))
        regions = self._sizes.items()
        for address, size in spans:
            if not any(start <= address <= start + room - size for start, room in regions):
                raise LookupError(f"{size} bytes at {address:#x} are not registered")
        return [(ctypes.c_ubyte * size).from_address(address) for address, size in spans]


def _copy(peer: Connection, spans: Sequence[Any], is_sending: bool) -> None:
    for span in spans:
        peer.send_bytes(span) if is_sending else peer.recv_bytes_into(span)
