"""The back end's entry points: lay out the rows, choose the rule, assemble the result."""

import torch
from torch import Tensor

from ascend_spec.ops import noise
from ascend_spec.ops.interface import GREEDY_BELOW, Batch, DraftDistributions, Fault, VerifyResult
from ascend_spec.ops.torch_backend import rules
from ascend_spec.ops.torch_backend.draws import draw
from ascend_spec.ops.torch_backend.rejection import Rejection
from ascend_spec.ops.torch_backend.rows import RowParams
from ascend_spec.ops.torch_backend.scan import scan


class TorchBackend:
    name = "torch"

    def summarise(self, logits: Tensor, batch: Batch) -> Tensor:
        params = RowParams.of(batch)
        summaries = [_of_sampled(scan(rows, params).summary, batch) for rows in logits.unbind(1)]
        return torch.stack(summaries, dim=1)

    def sample_draft(
        self, logits: Tensor, batch: Batch, step: int | Tensor
    ) -> tuple[Tensor, Tensor]:
        params = RowParams.of(batch)
        found = scan(logits, params)
        tokens = found.best
        if not batch.hints.all_greedy:
            if batch.method == "coupled":
                key = noise.keys(batch.seeds, batch.positions + step)
                clocks = noise.race_clocks(key, noise.Stream.COUPLED, logits.shape[1])
            else:
                key = noise.keys(batch.seeds, batch.positions)
                clocks = noise.race_clocks(key, noise.Stream.DRAFT, logits.shape[1], step)
            drawn = draw(logits, found, None, params.temperature, clocks)
            tokens = torch.where(batch.temperature < GREEDY_BELOW, tokens, drawn)
        drawable = (found.summary[:, 0] > -torch.inf) & _valid_parameters(batch)
        return torch.where(drawable, tokens, -1), _of_sampled(found.summary, batch)

    def verify(
        self,
        logits: Tensor,
        cu_num_logits: Tensor | None,
        draft_token_ids: Tensor,
        batch: Batch,
        q: DraftDistributions | None,
    ) -> VerifyResult:
        (num_rows, vocab), (size, max_drafts) = logits.shape, draft_token_ids.shape
        device = logits.device
        if cu_num_logits is None:
            cu_num_logits = torch.arange(0, num_rows + 1, max_drafts + 1, device=device)
        starts, ends = cu_num_logits[:-1].long(), cu_num_logits[1:].long()
        row_counts = ends - starts
        valid = _valid_parameters(batch) & (starts >= 0) & (ends <= num_rows)
        valid &= (row_counts >= 1) & (row_counts <= max_drafts + 1)

        steps = torch.arange(max_drafts + 1, device=device)
        rows = (starts[:, None] + steps).clamp_(0, num_rows - 1)
        num_drafts = torch.minimum(rules.leading_true(draft_token_ids >= 0), row_counts - 1)
        drafts = torch.nn.functional.pad(draft_token_ids.long(), (0, 1))
        drafts.masked_fill_(steps >= num_drafts[:, None], -1)

        params = RowParams.of(batch)
        all_rows = torch.arange(num_rows, device=device)
        owner = torch.searchsorted(ends, all_rows, right=True).clamp_(max=size - 1)
        row_params = params[owner]
        found = scan(logits, row_params)
        peaks = found.summary[rows, 0]

        # Greedy and coupled requests: the target picks its own token in every row.
        greedy = batch.temperature < GREEDY_BELOW
        picks = found.best[rows]
        if batch.method == "coupled" and not batch.hints.all_greedy:
            key = noise.keys(batch.seeds[owner], (batch.positions - starts)[owner] + all_rows)
            clocks = noise.race_clocks(key, noise.Stream.COUPLED, vocab)
            drawn = draw(logits, found, None, row_params.temperature, clocks)
            picks = torch.where(greedy[:, None], picks, drawn[rows])
        agreed = (picks == drafts) & (drafts >= 0) & (peaks > -torch.inf)
        num_accepted = rules.leading_true(agreed)
        last = picks.gather(1, num_accepted[:, None])[:, 0]
        if batch.method != "coupled" and not batch.hints.all_greedy:
            kept, drawn = Rejection(
                logits, found, rows, drafts, params, q if max_drafts else None
            ).run(batch)
            num_accepted = torch.where(greedy, num_accepted, kept)
            last = torch.where(greedy, last, drawn)

        all_masked = peaks.gather(1, num_accepted[:, None])[:, 0] == -torch.inf
        fault = all_masked.int() * Fault.ALL_MASKED
        fault.masked_fill_((peaks.isnan() & (steps <= num_drafts[:, None])).any(1), Fault.NAN)
        fault.masked_fill_(~valid, Fault.BAD_PARAMETER)
        failed = fault != Fault.NONE

        token_ids = drafts.scatter(1, num_accepted[:, None], last[:, None])
        token_ids.masked_fill_((steps > num_accepted[:, None]) | failed[:, None], -1)
        return VerifyResult(token_ids, num_accepted.masked_fill_(failed, 0), failed, fault)


def _valid_parameters(batch: Batch) -> Tensor:
    """[B]: the values are in range and agree with the hints. NaN fails every comparison."""
    greedy = batch.temperature < GREEDY_BELOW
    valid = (batch.temperature >= 0) & (batch.temperature < torch.inf) & (batch.positions >= 0)
    if batch.hints.all_greedy:
        valid &= greedy
    if batch.top_k is not None:
        valid &= batch.top_k >= 0
        if batch.hints.max_top_k is not None:
            valid &= greedy | ((batch.top_k > 0) & (batch.top_k <= batch.hints.max_top_k))
    if batch.top_p is not None:
        valid &= (batch.top_p > 0) & (batch.top_p <= 1)
    if batch.min_p is not None:
        valid &= (batch.min_p >= 0) & (batch.min_p <= 1)
    return valid


def _of_sampled(summary: Tensor, batch: Batch) -> Tensor:
    """Zero the total of each row that no draft is sampled from."""
    sampled = (batch.temperature >= GREEDY_BELOW) & (summary[:, 0] > -torch.inf)
    summary[:, 2].masked_fill_(~(sampled & _valid_parameters(batch)), 0)
    return summary
