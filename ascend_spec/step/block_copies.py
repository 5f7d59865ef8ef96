"""Copies between the blocks of a cache, and touches no other block.

Blocks may lie apart, with another cache's between them. Given an index into such a view, CANN would
copy all of it out and back, over whatever has arrived meanwhile. So the index here is into the
contiguous memory that the view spans.
"""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from ascend_spec.ops.torch_backend.tiles import chunks
from ascend_spec.sampling.batch import upload


def copy_blocks(
    caches: Sequence[Tensor],  # [blocks, rows, ...], each block contiguous
    sources: np.ndarray,
    targets: np.ndarray,  # A target may be its own source, but no other's.
    first_rows: np.ndarray | int = 0,  # Of each source. They go to its target's row 0.
    spare_rows: int = 0,  # So many of a target's last rows stay as they are.
) -> None:
    @cache  # Most layers are laid out alike.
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
