"""From the target's logits to each request's tokens, and on to the next drafts."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from ascend_spec.batch import upload
from ascend_spec.ops.interface import Backend, DraftDistributions
from ascend_spec.processors import temper_and_filter
from ascend_spec.step.drafts import DraftSampler
from ascend_spec.step.edits import LogitEdits
from ascend_spec.step.faults import nan_rows
from ascend_spec.step.histories import Histories
from ascend_spec.step.layout import RowLayout
from ascend_spec.step.requests import RequestBatch
from ascend_spec.step.token_lists import TokenLists
from ascend_spec.verification import verify_rows


@dataclass(frozen=True, kw_only=True, eq=False)
class StepInputs:
    requests: RequestBatch
    layout: RowLayout
    logits: Tensor  # [rows, V], with any padding last
    drafts: Tensor  # [B, width - 1]
    positions: Tensor  # [B]: where each request's first new token stands
    nan_rows: Tensor | None = None  # [rows], if found before a grammar's mask overwrote them
    edit: Callable[[Tensor], Tensor] | None = None  # A host's stand-in for `LogitEdits`.
    q: DraftDistributions | None = None  # For drafts that the verifier's sampler did not draw.
    logprobs_mode: str | None = None  # In vLLM's spelling, if any request wants logprobs.
    given_tokens: Mapping[int, int] = field(default_factory=dict)  # By request; it has no drafts.


@dataclass(frozen=True, eq=False)
class StepResult:
    token_ids: Tensor  # [B, width], padded with -1; a failed request has the filler token 0
    num_accepted: Tensor  # [B]
    faults: Tensor  # [B]
    logprob_logits: Tensor | None  # [rows, V]: raw or processed, as the mode asks


class Verifier:
    """Also serves steps without drafts, so that no neighbour can change a seeded request."""

    def __init__(self, backend: Backend, draft_sampler: DraftSampler | None = None) -> None:
        self.backend, self.draft_sampler = backend, draft_sampler
        self._histories = Histories()
        self._lists: TokenLists | None = None

    def run(self, inputs: StepInputs) -> StepResult:
        requests, layout = inputs.requests, inputs.layout
        raw = inputs.logits[: layout.num_rows]
        edit = inputs.edit or self._edits(inputs)
        edited = _with_nan_restored(edit(raw), raw, inputs.nan_rows)

        q = inputs.q if self.draft_sampler is None else self.draft_sampler.distributions(requests)
        bounds, batch = None if layout.uniform else layout.bounds, requests.at(inputs.positions)
        result = verify_rows(edited, bounds, inputs.drafts, batch, q, self.backend)
        for index, token_id in inputs.given_tokens.items():
            result.token_ids[index, 0].fill_(token_id)
            result.fault[index].zero_()
        if self.draft_sampler is not None:
            self.draft_sampler.prepare(requests, inputs.positions + result.num_accepted + 1)
        # The engine hangs on a request with no token; the scheduler withholds this filler.
        result.token_ids[:, 0].clamp_(min=0)

        reported = None if inputs.logprobs_mode is None else raw
        if inputs.logprobs_mode in ("processed_logits", "processed_logprobs"):
            reported = edited if batch.hints.all_greedy else self._filtered(edited, inputs)
        return StepResult(result.token_ids, result.num_accepted, result.fault, reported)

    def _edits(self, inputs: StepInputs) -> LogitEdits:
        if self._lists is None or self._lists.batch is not inputs.requests:
            self._lists = TokenLists(inputs.requests)
        return LogitEdits(
            self._lists, self._histories, inputs.layout, inputs.drafts, inputs.positions
        )

    def _filtered(self, logits: Tensor, inputs: StepInputs) -> Tensor:
        owners = np.repeat(np.arange(inputs.layout.size), inputs.layout.counts)
        by_row = inputs.requests.repeated(upload(owners, logits.device))
        cuts = self.backend.summarise(logits[:, None], by_row)[..., 1]
        return temper_and_filter(logits[:, None], by_row.temperature, cuts)[:, 0]


def _with_nan_restored(edited: Tensor, raw: Tensor, has_nan: Tensor | None) -> Tensor:
    """A mask overwrites NaN, which must fail its request all the same."""
    if has_nan is None and edited is not raw:
        has_nan = nan_rows(raw)
    if has_nan is not None:
        edited[:, 0].masked_fill_(has_nan[: len(edited)], torch.nan)
    return edited
