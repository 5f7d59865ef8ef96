"""Divides a step's requests among tensor-parallel ranks, which each hold a slice of every row."""

from dataclasses import replace

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ascend_spec.sampling.batch import upload
from ascend_spec.step.inputs import GrammarMask, StepInputs, StepResult
from ascend_spec.step.layout import RowLayout, layout_of
from ascend_spec.step.verifier import Verifier


class Shard:
    """Holds the run of requests that this rank verifies, and exchanges data with the other ranks.

    Every rank takes as many as the first, so the last runs may overlap. No rank is then ever empty,
    and the results need no padding.
    """

    def __init__(self, layout: RowLayout, group: dist.ProcessGroup, device: torch.device) -> None:
        self._group, ranks = group, group.size()
        self._share = -(-layout.num_reqs // ranks)
        firsts = [min(rank * self._share, layout.num_reqs - self._share) for rank in range(ranks)]
        bounds = [*layout.starts.tolist(), layout.num_rows]
        self._rows_by_rank = [slice(bounds[i], bounds[i + self._share]) for i in firsts]
        self.requests = slice(firsts[group.rank()], firsts[group.rank()] + self._share)
        self.rows = self._rows_by_rank[group.rank()]
        self.layout = layout_of(layout.counts[self.requests].tolist(), device, layout.rows_per_req)
        self._sources = None  # If runs overlap: each request's place among the gathered results.
        if self._share * ranks != layout.num_reqs:
            owners, indices = np.arange(layout.num_reqs) // self._share, np.arange(layout.num_reqs)
            self._sources = upload(owners * self._share + indices - np.take(firsts, owners), device)

    def exchange(self, logits: Tensor) -> Tensor:
        """Trades this rank's [rows, V / ranks] slice of all rows for its own whole rows."""
        ranks, count = len(self._rows_by_rank), self.layout.num_rows
        if self._sources is not None:
            logits = torch.cat([logits[rows] for rows in self._rows_by_rank])
        sent = [rows.stop - rows.start for rows in self._rows_by_rank]
        received = logits.new_empty(ranks * count, logits.shape[1])
        dist.all_to_all_single(received, logits.contiguous(), [count] * ranks, sent, self._group)
        return received.view(ranks, count, -1).transpose(0, 1).flatten(1)

    def gather(self, values: Tensor) -> Tensor:
        """Gathers [its requests x n, ...] from every rank into [B x n, ...]."""
        gathered = values.new_empty(len(self._rows_by_rank) * len(values), *values.shape[1:])
        dist.all_gather_into_tensor(gathered, values.contiguous(), self._group)
        if self._sources is None:
            return gathered
        return gathered.unflatten(0, (-1, len(values) // self._share))[self._sources].flatten(0, 1)

    def run(self, verifier: Verifier, inputs: StepInputs) -> StepResult:
        """Verifies this rank's requests, and returns the result for the whole batch.

        `inputs` is for the whole batch too. Only the logits, in both, are this rank's rows alone.
        """
        ours = verifier.verify(self._part_of(inputs))
        columns = [ours.token_ids, ours.num_accepted[:, None], ours.faults[:, None]]
        packed = self.gather(torch.cat([column.to(ours.token_ids.dtype) for column in columns], 1))
        token_ids, accepted, faults = packed[:, :-2].contiguous(), packed[:, -2], packed[:, -1]
        verifier.prepare_drafts(inputs.requests, inputs.positions, accepted)
        return StepResult(token_ids, accepted, faults.contiguous(), ours.logprob_logits)

    def _part_of(self, inputs: StepInputs) -> StepInputs:
        first, last, grammar = self.requests.start, self.requests.stop, inputs.grammar
        if grammar is not None:
            ours = (grammar.rows >= self.rows.start) & (grammar.rows < self.rows.stop)
            rows = grammar.rows[ours] - self.rows.start
            grammar = GrammarMask(rows, grammar.allowed[ours]) if len(rows) else None
        given = inputs.given_tokens.items()
        return replace(
            inputs,
            requests=inputs.requests.part(first, last),
            layout=self.layout,
            drafts=inputs.drafts[self.requests],
            positions=inputs.positions[self.requests],
            grammar=grammar,
            given_tokens={index - first: token for index, token in given if first <= index < last},
        )
