"""Tells the back end which requests have edits, and where those are."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ascend_spec.ops.interface import EditColumn, Edits, Histories
from ascend_spec.sampling.batch import upload
from ascend_spec.step.faults import nan_rows
from ascend_spec.step.layout import RowLayout
from ascend_spec.step.requests import RequestBatch


class EditTable:
    """Builds a step's `Edits`. It uploads nothing while the same requests keep their rows."""

    def __init__(self) -> None:
        self._key: object = None

    def of(
        self,
        requests: RequestBatch,
        layout: RowLayout,
        copied: list[int],  # The requests whose rows are copied, in ascending order.
        slots: dict[int, int],  # By request: where its history is.
    ) -> Edits:
        """Returns the edits without their copies and histories, which `completed` adds."""
        if (key := (requests, layout, copied, slots)) != self._key:
            self._key, self._edits = key, _placed(*key)
        return self._edits


def completed(
    edits: Edits, histories: Histories | None, copies: Tensor | None, has_nan: Tensor | None
) -> Edits:
    """Returns `edits` with their histories and copies.

    A copy of a row that had NaN gets NaN again, since a mask may have overwritten it and the
    request must still fail.
    """
    if copies is not None and has_nan is not None:
        copies[:, 0].masked_fill_(has_nan, torch.nan)
    return replace(edits, copies=copies, histories=histories)


def rows_to_copy(logits: Tensor, edits: Edits) -> tuple[Tensor, Tensor]:
    """Returns the rows that `edits` replaces, perhaps as `logits` itself, and which hold NaN."""
    rows = logits if len(edits.copied_rows) == len(logits) else logits[edits.copied_rows]
    return rows, nan_rows(rows)


def _placed(
    requests: RequestBatch, layout: RowLayout, copied: list[int], slots: dict[int, int]
) -> Edits:
    table, penalised = np.full((layout.num_reqs, len(EditColumn)), -1.0), list(slots)
    table[copied, EditColumn.COPY] = layout.counts[copied].cumsum() - layout.counts[copied]
    limits = torch.finfo(torch.float32)
    for index, slot in slots.items():
        request = requests.requests[index]
        # A penalty that fp32 rounds to 0 or infinity could turn a logit into NaN.
        repetition = min(max(request.repetition_penalty, limits.tiny), limits.max)
        penalties = repetition, request.frequency_penalty, request.presence_penalty
        table[index, EditColumn.SLOT :] = slot, *penalties
    is_copied = np.repeat(table[:, EditColumn.COPY] >= 0, layout.counts)
    return Edits(
        table=upload(table, requests.device, np.float32),
        copied_rows=upload(np.flatnonzero(is_copied), requests.device),
        penalised=upload(penalised, requests.device),
        penalised_rows=upload((layout.starts[:, None] + layout.steps)[penalised], requests.device),
    )
