"""Emulates a device's limit on graphs, `ASCEND_SPEC_MAX_GRAPHS`, and what a refused capture leaves.

Each graph holds streams until it is freed. torch_npu has already told its allocator and its random
generator of a capture when the device refuses it, and tells neither of the failure.
"""

import gc
import os
import weakref

LIMIT = "ASCEND_SPEC_MAX_GRAPHS"

captured: "weakref.WeakSet[object]" = weakref.WeakSet()
left_capturing: set[str] = set()


def admit(graph: object) -> None:
    if "allocator" in left_capturing:
        raise RuntimeError("the allocator is still recording for a capture that failed")
    if limit := os.environ.get(LIMIT):
        if len(captured) >= int(limit):
            gc.collect()
        if len(captured) >= int(limit):
            left_capturing.update(("allocator", "generator"))
            raise RuntimeError(f"error code is 207008: {limit} graphs have used up the streams")
    captured.add(graph)


def end_allocating_to_pool(device: object, pool: object) -> None:
    if "allocator" not in left_capturing:
        raise RuntimeError("the allocator is not recording")
    left_capturing.remove("allocator")


class Generator:
    """Stands for the device's default generator. A copy of its state knows of no capture."""

    def clone_state(self) -> "Generator":
        return Generator()

    def graphsafe_set_state(self, other: "Generator") -> None:
        if other is not self:
            left_capturing.discard("generator")
