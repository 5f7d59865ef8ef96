"""Chooses whose logprobs a request gets."""

import numpy as np
import torch
from torch import Tensor

from ascend_spec.sampling.batch import upload


def with_named_tokens(top_ids: Tensor, named: dict[int, list[int]], rows_per_req: int) -> Tensor:
    """Returns [rows, n] token ids: each row's chosen one, then those its request names or its top.

    `named` is by request. Those of other ranks count for the number of columns alone.
    """
    columns = max(top_ids.shape[1], 1 + max(map(len, named.values())))
    table = np.full((len(top_ids) // rows_per_req, columns), -1)
    for index in named.keys() & range(len(table)):
        table[index, 1 : 1 + len(named[index])] = named[index]
    by_row = upload(table.repeat(rows_per_req, axis=0), top_ids.device)
    padded = torch.nn.functional.pad(top_ids.int(), (0, columns - top_ids.shape[1]))
    return torch.where(by_row < 0, padded.long(), by_row)
