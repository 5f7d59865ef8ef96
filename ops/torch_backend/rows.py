"""Describes rows of logits: their requests and their parameters."""

from dataclasses import dataclass, fields, replace
from functools import cached_property

import torch
from torch import Tensor

from ascend_spec.ops.interface import GREEDY_BELOW, Batch, Hints
from ascend_spec.ops.noise import MAX_VOCAB
from ascend_spec.ops.torch_backend.forms import constant, quotient, store
from ascend_spec.ops.torch_backend.tiles import indices

# Of what top-p drops. `tests/long_runs/draft_filters.py` measures the choices.
_MIN_P_FOR_TOP_P = 0.2


class RowTable:
    """Moves values between rows and [B, rows_per_req].

    Without `bounds`, every request has `rows_per_req` rows.
    """

    def __init__(
        self, logits: Tensor, bounds: Tensor | None, num_reqs: int, rows_per_req: int
    ) -> None:
        self.steps = indices(rows_per_req, logits.device)
        self._num_rows = len(logits)
        self.counts: Tensor | None = None  # [B, 1], if they may differ; 0 for bad bounds.
        if bounds is None:
            self.rows = indices(len(logits), logits.device).view(num_reqs, rows_per_req)
            return
        starts, ends = bounds[:-1, None].long(), bounds[1:, None].long()
        counts = ends - starts
        is_bad = (starts < 0) | (ends > len(logits)) | (counts > rows_per_req)
        self.counts = torch.where(is_bad, constant(0, counts), counts)
        self.rows = (starts + self.steps).clamp_(0, len(logits) - 1)

    @cached_property
    def places(self) -> Tensor:
        """Returns each row's index in a flattened [B, rows_per_req], in int32."""
        places = indices(self.rows.numel(), self.rows.device, torch.int32)
        if self.counts is None:
            return places
        spare = self._num_rows  # It takes the entries past a request's count.
        rows = torch.where(self.steps < self.counts, self.rows, constant(spare, self.rows))
        return store(places.new_zeros(spare + 1), rows.flatten(), places)[:-1]

    @cached_property
    def owners(self) -> Tensor:
        return quotient(self.places, len(self.steps))

    def of(self, by_row: Tensor | None) -> Tensor:
        """Regroups [rows, 1] as [B, rows_per_req]. Entries past a request's count mean nothing."""
        assert by_row is not None
        return self.grouped(by_row)[..., 0]

    def grouped(self, by_row: Tensor) -> Tensor:
        """Regroups [rows, n] as [B, rows_per_req, n]."""
        return by_row.unflatten(0, self.rows.shape) if self.counts is None else by_row[self.rows]

    def first_rows(self, by_row: Tensor) -> Tensor:
        """Returns the first of each request's rows."""
        return by_row[:: len(self.steps)] if self.counts is None else by_row[self.rows[:, 0]]

    def by_row(self, by_request: Tensor) -> Tensor:
        """Regroups [B, rows_per_req] as [rows, 1]."""
        column = by_request.reshape(-1, 1)
        return column if self.counts is None else column[self.places]


@dataclass(frozen=True, eq=False)
class RowParams:
    """Holds the sampling parameters as [rows, 1] columns, and what follows from them alone."""

    temperature: Tensor  # 1 for a greedy row.
    greedy: Tensor | None  # None if no row is.
    top_k: Tensor | None
    top_p: Tensor | None
    min_p: Tensor | None
    hints: Hints

    @classmethod
    def of(cls, batch: Batch, table: RowTable | None = None) -> "RowParams":
        """Returns those of the table's rows, or by default of one row for each request."""
        if table is not None and table.counts is not None:
            return cls.of(batch)[table.owners]
        memo, key = ({} if batch.memo is None else batch.memo), (cls, table and len(table.steps))
        if key not in memo:
            memo[key] = cls._by_request(batch) if table is None else cls.of(batch)[table.owners]
        params: RowParams = memo[key]
        return params

    @classmethod
    def _by_request(cls, batch: Batch) -> "RowParams":
        temperature, greedy = batch.temperature, None
        if not batch.hints.none_greedy:
            greedy = temperature < GREEDY_BELOW
            temperature = temperature.masked_fill(greedy, 1.0)
        filters = batch.top_k, batch.top_p, batch.min_p
        return cls(temperature, greedy, *filters, batch.hints)[:, None]

    def __getitem__(self, rows: Tensor | slice | tuple[slice, None]) -> "RowParams":
        if isinstance(rows, slice) and rows.start == 0 and rows.stop >= len(self.temperature):
            return self  # With what it has worked out.
        columns = {field.name: getattr(self, field.name) for field in fields(self)}
        taken = {name: part[rows] for name, part in columns.items() if isinstance(part, Tensor)}
        return replace(self, **taken)  # type: ignore[arg-type]

    @property
    def divisor(self) -> Tensor | None:
        """Returns the temperature, or None if it is 1 in every row, which saves a pass."""
        return None if self.hints.unit_temperature else self.temperature

    @property
    def is_filtered(self) -> bool:
        return not (self.top_k is None and self.top_p is None and self.min_p is None)

    @cached_property
    def without_a_sort(self) -> "RowParams":
        """Returns those of a draft that may skip its filters: a min-p stands in for its top-p."""
        if self.top_p is None or self.top_k is not None:  # Nothing stands in for a top-k.
            return self
        like_top_p = (1 - self.top_p) * _MIN_P_FOR_TOP_P
        min_p = like_top_p if self.min_p is None else torch.maximum(self.min_p, like_top_p)
        return replace(self, top_p=None, min_p=min_p)

    @cached_property
    def last_rank(self) -> Tensor:
        """Returns the rank of the last logit that top-k keeps, or the last that any may."""
        assert self.top_k is not None
        most = min(self.hints.max_top_k or MAX_VOCAB, MAX_VOCAB)
        top_k = torch.where(self.top_k > 0, self.top_k, constant(most, self.top_k))
        return top_k.clamp_(max=most).sub_(1)

    @cached_property
    def counts_by_rank(self) -> tuple[Tensor, Tensor]:
        """Returns a and b, such that a + b n is how many tokens each rank stands for.

        Top-k keeps n tokens: one for each rank before the last, and all others for that.
        """
        ranks = indices(self.hints.max_top_k or 0, self.temperature.device)
        is_last = (ranks == self.last_rank).float()
        return (ranks < self.last_rank).float() - is_last * self.last_rank.int(), is_last

    @cached_property
    def min_p_margin(self) -> Tensor | None:
        """Returns how far min-p's threshold lies from the largest logit."""
        return None if self.min_p is None else self.temperature * self.min_p.log()

    @cached_property
    def has_top_p(self) -> Tensor:
        assert self.top_p is not None
        return self.top_p < 1
