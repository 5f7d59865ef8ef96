"""Emulates the allocator behind sleep mode. Memory that is given up comes back as rubbish."""

import ctypes
import weakref
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ascend_spec.emulator.modules import ImportEdits, add_module, do_nothing

# Finite as a float of any width, and out of range as an index.
_RUBBISH = 0x3C

edits = ImportEdits()
open_pools: list[object] = []


class _Pool(TorchDispatchMode):
    """Reports each storage that an operator makes, and its end, to the host's allocator."""

    def __init__(self, callbacks: tuple[Callable[..., Any], Callable[..., Any]]) -> None:
        super().__init__()
        self._on_allocation, self._on_free = callbacks
        self._sizes: dict[int, int] = {}  # By address.

    def __enter__(self) -> Any:
        open_pools.append(self)
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        open_pools.pop()
        super().__exit__(*error)

    def snapshot(self) -> list[dict[str, Any]]:
        """Returns the segments in use. Here each holds one tensor."""
        return [
            {"address": at, "allocated_size": size, "blocks": [{"address": at, "state": "active"}]}
            for at, size in self._sizes.items()
        ]

    def _free(self, address: int) -> None:
        del self._sizes[address]
        self._on_free(address)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        known = {0, *(tensor.untyped_storage().data_ptr() for tensor in given)}
        for leaf in tree_leaves(result):
            if (
                isinstance(leaf, Tensor)
                and (storage := leaf.untyped_storage()).data_ptr() not in known
            ):
                known.add(address := storage.data_ptr())
                self._on_allocation((0, storage.nbytes(), address, 0))
                self._sizes[address] = storage.nbytes()
                weakref.finalize(storage, self._free, address)
        return result


def install() -> None:
    edits.install()
    add_module("acl")
    add_module(
        "acl.rt", memcpy=lambda to, limit, source, size, kind: ctypes.memmove(to, source, size)
    )
    add_module(
        "torch_npu.npu.memory",
        NPUPluggableAllocator=object,
        MemPool=_Pool,
        use_mem_pool=lambda pool: pool,
    )


@edits.after("vllm_ascend.device_allocator.camem")
def _without_the_compiled_allocator(module: Any) -> None:
    module.get_pluggable_allocator = lambda *callbacks: SimpleNamespace(_allocator=callbacks)
    module.python_create_and_map = do_nothing
    module.python_unmap_and_release = lambda _, size, address, handle: ctypes.memset(
        address, _RUBBISH, size
    )
