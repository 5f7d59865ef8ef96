"""The host's rejection sampler class, on top of the plugin's verification."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from vllm.v1.outputs import LogprobsTensors, SamplerOutput
from vllm.v1.sample.metadata import SamplingMetadata
from vllm.v1.sample.sampler import Sampler
from vllm.v1.spec_decode.metadata import SpecDecodeMetadata
from vllm_ascend.sample.rejection_sampler import AscendRejectionSampler

from ascend_spec.hosts.faults import nan_rows
from ascend_spec.hosts.requests import RequestBatch, upload
from ascend_spec.hosts.v1.logit_edits import LogitEdits
from ascend_spec.ops.interface import Backend, Batch, DraftDistributions
from ascend_spec.processors import temper_and_filter


@dataclass(frozen=True, eq=False)
class Step:
    """What the plugin needs to know beyond the host's metadata."""

    requests: RequestBatch
    positions: Tensor  # [B]: where each request's first new token stands
    q: DraftDistributions | None = None
    nan_rows: Tensor | None = None  # Found before a grammar's mask could overwrite them.


@dataclass
class GuardedOutput(SamplerOutput):
    num_accepted: Tensor
    fault: Tensor


class SpecRejectionSampler(AscendRejectionSampler):
    """Samples steps without drafts too, so that no neighbour can change a seeded request."""

    def __init__(self, sampler: Sampler, backend: Backend, logprobs_mode: str) -> None:
        super().__init__(sampler)
        self.backend = backend
        self.logprobs_mode = logprobs_mode

    def forward(
        self,
        metadata: SpecDecodeMetadata | None,
        draft_probs: None,
        logits: Tensor,
        sampling_metadata: SamplingMetadata,
        step: Step,
    ) -> GuardedOutput:
        batch = step.requests.at(step.positions)
        row_counts = np.array(metadata.num_draft_tokens if metadata else [0] * len(batch)) + 1
        raw = logits[: row_counts.sum()]  # LM-head TP pads the rows.
        drafts, cu_num_logits = _pad_drafts(metadata, row_counts, logits.device)

        edited, has_nan = raw, step.nan_rows
        edits = LogitEdits(step.requests, sampling_metadata, row_counts, drafts, step.positions)
        if edits.needed:
            has_nan = nan_rows(raw) if has_nan is None else has_nan
            edits.apply(edited := raw.to(torch.float32, copy=True))
        if has_nan is not None:
            edited[:, 0].masked_fill_(has_nan[: len(raw)], torch.nan)

        result = self.backend.verify(edited, cu_num_logits, drafts, batch, step.q)
        token_ids = result.token_ids.int()
        # The engine hangs on a request with no token; the scheduler withholds this filler.
        token_ids[:, 0].clamp_(min=0)
        logprobs = None
        if sampling_metadata.max_num_logprobs is not None or sampling_metadata.logprob_token_ids:
            source = edited if self.logprobs_mode.startswith("processed") else raw
            logprobs = self._logprobs(source, row_counts, token_ids, batch, sampling_metadata)
        return GuardedOutput(token_ids, logprobs, result.num_accepted, result.fault)

    def _logprobs(
        self,
        logits: Tensor,
        row_counts: np.ndarray,
        token_ids: Tensor,
        batch: Batch,
        sampling_metadata: SamplingMetadata,
    ) -> LogprobsTensors:
        """One row for each entry of `token_ids`; the host drops those of the padding."""
        size, width = token_ids.shape
        if len(logits) != size * width:
            steps = np.minimum(np.arange(width), row_counts[:, None] - 1)
            rows = (row_counts.cumsum() - row_counts)[:, None] + steps
            logits = logits[upload(rows.ravel(), logits.device)]
        if self.logprobs_mode.startswith("processed") and not batch.hints.all_greedy:
            logits = logits.reshape(size, width, -1)
            cuts = self.backend.summarise(logits, batch)[..., 1]
            logits = temper_and_filter(logits, batch.temperature, cuts).flatten(0, 1)
        if self.logprobs_mode.endswith("logits"):
            scores = logits.float()
        else:
            scores = self.sampler.compute_logprobs(logits)

        chosen = token_ids.flatten().long().clamp_(min=0)
        if wanted := sampling_metadata.logprob_token_ids:
            by_row = {
                owner * width + step: ids for owner, ids in wanted.items() for step in range(width)
            }
            return self.sampler.gather_specific_token_logprobs(scores, by_row, chosen)
        return self.sampler.gather_logprobs(scores, sampling_metadata.max_num_logprobs, chosen)


def _pad_drafts(
    metadata: SpecDecodeMetadata | None, row_counts: np.ndarray, device: torch.device
) -> tuple[Tensor, Tensor | None]:
    """The host's flat drafts as [B, K], and the row bounds if the counts are ragged."""
    size, max_drafts = len(row_counts), int(row_counts.max()) - 1
    if metadata is None:
        return torch.empty(size, 0, dtype=torch.int32, device=device), None
    flat = metadata.draft_token_ids
    if len(flat) == size * max_drafts:
        return flat.view(size, max_drafts), None
    bounds = np.concatenate([[0], row_counts.cumsum()])
    # Entries past a request's own drafts are its neighbour's; the bounds rule them out.
    index = (bounds[:-1] - np.arange(size))[:, None] + np.arange(max_drafts)
    return flat[upload(index.clip(max=len(flat) - 1), device)], upload(bounds, device)
