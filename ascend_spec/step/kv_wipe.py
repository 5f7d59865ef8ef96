"""Zeroes KV blocks. Attention reads whole blocks, and its mask does not stop a NaN left in one."""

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
        for run in np.split(ids, np.flatnonzero(np.diff(ids) > 1) + 1):
            blocks[run[0] : run[-1] + 1].zero_()
