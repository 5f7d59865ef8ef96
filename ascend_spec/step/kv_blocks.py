"""Zeroes and copies blocks of a KV cache, and touches no other block.

Blocks may lie apart, with another cache's between them. Given an index into such a view, CANN would
copy all of it out and back, over whatever has arrived meanwhile. So the index of a copy is into the
contiguous memory that the view spans.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ascend_spec.ops.torch_backend.tiles import chunks
from ascend_spec.sampling.batch import upload


@torch.inference_mode()
def wipe(
    caches: Sequence[object], block_ids: Sequence[int], num_blocks: int, device: torch.device
) -> None:
    """Zeroes blocks of caches that count them in the first or second dimension, maybe in pieces.

    No cache may be in the NZ format, whose bytes lie in another order. Only a 310P's are.
    """
    distinct = {
        (cache.data_ptr(), cache.shape, cache.stride()): cache
        for cache in caches
        if isinstance(cache, Tensor) and cache.device.type == device.type and cache.numel()
    }
    ids = np.unique(block_ids)
    index = upload(ids, device)
    for cache in distinct.values():
        for part in cache.unbind() if len(cache) % num_blocks and len(cache) == 2 else [cache]:
            if len(part) % num_blocks:
                continue  # It is indexed by something else.
            blocks = part.unflatten(0, (num_blocks, -1))
            # CANN first makes all the zeros that it writes, in memory that was never profiled.
            for chunk in chunks(len(ids), blocks[0].nbytes):
                _zero(blocks, ids[chunk], index[chunk])


def _zero(blocks: Tensor, ids: np.ndarray, index: Tensor) -> None:
    if blocks.is_contiguous():
        # The vector cores store any number of int8 by index, unlike some other dtypes.
        as_bytes = blocks.view(torch.int8)
        as_bytes[index] = as_bytes.new_zeros(())
    else:  # An indexed store would copy the whole view out and back, over newer KV.
        # CANN cannot zero every dtype of scales.
        blocks = blocks.view(torch.int8) if blocks.element_size() == 1 else blocks
        for run in np.split(ids, np.flatnonzero(np.diff(ids) > 1) + 1):
            blocks[run[0] : run[-1] + 1].zero_()


def copy_blocks(
    caches: Sequence[Tensor],  # [blocks, rows, ...], each block contiguous
    sources: np.ndarray,
    targets: np.ndarray,  # A target may be its own source, but no other's.
    first_rows: np.ndarray | int = 0,  # Of each source. They go to its target's row 0.
    spare_rows: int = 0,  # So many of a target's last rows stay as they are.
) -> None:
    @functools.cache  # Most layers are laid out alike.
    def places(per_block: int, per_row: int, rows: int, device: torch.device) -> Tensor:
        starts = np.stack([sources * per_block + first_rows * per_row, targets * per_block])
        return upload(starts[:, :, None] + np.arange(rows * per_row), device)

    for blocks in caches:
        by_row = blocks.view(*blocks.shape[:2], -1)
        (count, rows, width), stride = by_row.shape, by_row.stride(0)
        assert by_row[0].is_contiguous()
        unit = math.gcd(stride, width)
        span = (count - 1) * stride + rows * width
        memory = by_row.as_strided((span // unit, unit), (unit, 1))
        read, written = places(stride // unit, width // unit, rows - spare_rows, blocks.device)
        for chunk in chunks(len(sources), rows * width):
            memory.index_copy_(0, written[chunk].flatten(), memory[read[chunk].flatten()])
