"""The host's rejection sampler class, on top of the plugin's step."""

from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.v1.outputs import LogprobsTensors, SamplerOutput
from vllm.v1.sample.metadata import SamplingMetadata
from vllm.v1.sample.rejection_sampler import RejectionSampler
from vllm.v1.sample.sampler import Sampler
from vllm.v1.spec_decode.metadata import SpecDecodeMetadata
from vllm_ascend.sample.rejection_sampler import AscendRejectionSampler

from ascend_spec.backends import choose_backend
from ascend_spec.batch import upload
from ascend_spec.hosts.device import device_has_nan
from ascend_spec.hosts.v1.requests import requests_in
from ascend_spec.step.drafts import distributions_from
from ascend_spec.step.inputs import StepInputs, StepResult
from ascend_spec.step.layout import RowLayout, layout_of
from ascend_spec.step.requests import RequestBatch
from ascend_spec.step.sharding import Shard
from ascend_spec.step.verifier import Verifier
from ascend_spec.warmup import WarmupSpec


class SpecRejectionSampler(AscendRejectionSampler):
    """A drop-in for the host's class. The engine, which knows its requests, calls `step`."""

    def __init__(
        self,
        sampler: Sampler,
        spec_config: Any = None,
        device: torch.device | None = None,
        *,
        verifier: Verifier | None = None,
        logprobs_mode: str | None = None,
    ) -> None:
        if spec_config is not None and spec_config.rejection_sample_method != "standard":
            raise ValueError('spec_config must have rejection_sample_method="standard"')
        RejectionSampler.__init__(self, sampler)  # The Ascend class would need an engine's config.
        self.verifier, self.logprobs_mode = verifier, logprobs_mode or sampler.logprobs_mode

    def forward(
        self,
        metadata: SpecDecodeMetadata,
        draft_probs: Tensor | None,  # [drafts, V]; None for drafts that were not sampled
        logits: Tensor,  # [drafts + B, V]
        sampling_metadata: SamplingMetadata,
    ) -> SamplerOutput:
        """Returns [B, K + 1] int32 tokens, padded with -1; a request that fails has only -1."""
        device, vocab = logits.device, logits.shape[1]
        layout = layout_in(metadata, len(metadata.num_draft_tokens), device)
        is_bonus = np.isin(np.arange(layout.num_rows), layout.starts + layout.counts - 1)
        bonus_logits = logits[metadata.bonus_logits_indices]
        rows = logits.new_zeros(layout.num_rows, vocab)
        rows[upload(np.flatnonzero(~is_bonus), device)] = logits[metadata.target_logits_indices]
        rows[upload(np.flatnonzero(is_bonus)[: len(bonus_logits)], device)] = bonus_logits

        requests = requests_in(sampling_metadata, layout.size, device)
        batch = RequestBatch(requests, "standard", vocab, device)
        positions = upload([len(request.output_token_ids) for request in requests], device)
        q = None
        if draft_probs is not None and layout.width > 1:
            temperature = batch.at(positions).temperature
            q = distributions_from(layout.drafts_by_request(draft_probs), temperature)
        result = self._verify(metadata, rows, sampling_metadata, batch, positions, layout, q=q)

        token_ids = result.token_ids.int()
        # The step has drawn the bonus token as the stock sampler would. Any other keeps its say.
        if getattr(type(self.sampler), "forward", None) is not Sampler.forward:
            plain = replace(sampling_metadata, max_num_logprobs=None, logprob_token_ids=None)
            bonus = self.sampler(bonus_logits, plain, predict_bonus_token=True).sampled_token_ids
            last = upload(layout.counts[:, None] - 1, device)
            reached = token_ids.gather(1, last) >= 0
            token_ids.scatter_(1, last, torch.where(reached, bonus.view(-1, 1), -1).int())
        token_ids.masked_fill_(result.faults[:, None] != 0, -1)
        return SamplerOutput(
            token_ids, self._logprobs(result, token_ids, layout, sampling_metadata)
        )

    def step(
        self,
        metadata: SpecDecodeMetadata | None,
        logits: Tensor,
        sampling_metadata: SamplingMetadata,
        requests: RequestBatch,
        positions: Tensor,
        shard: Shard | None = None,  # If given, `logits` holds only its rows.
        **inputs: Any,
    ) -> tuple[SamplerOutput, Tensor]:
        """The tokens, and each request's fault. `inputs` are further `StepInputs`."""
        sampling, layout = (
            sampling_metadata,
            layout_in(metadata, len(requests.ids), requests.device),
        )
        result = self._verify(
            metadata, logits, sampling, requests, positions, layout, shard, **inputs
        )
        tokens, logprobs = result.token_ids, None
        if shard is None:
            logprobs = self._logprobs(result, tokens, layout, sampling)
        elif ours := self._logprobs(result, tokens, shard.layout, sampling, shard.requests.start):
            logprobs = LogprobsTensors(*map(shard.gather, ours[:3]))
        return SamplerOutput(tokens, logprobs), result.faults

    def _verify(
        self,
        metadata: SpecDecodeMetadata | None,
        logits: Tensor,
        sampling: SamplingMetadata,
        requests: RequestBatch,
        positions: Tensor,
        layout: RowLayout,
        shard: Shard | None = None,
        **inputs: Any,
    ) -> StepResult:
        drafts = metadata.draft_token_ids if metadata else logits.new_empty(0, dtype=torch.int32)
        wants_logprobs = sampling.max_num_logprobs is not None or sampling.logprob_token_ids
        verifier = self.verifier or _default_verifier(logits.shape[1], logits.dtype, logits.device)
        step = StepInputs(
            requests=requests,
            layout=layout,
            logits=logits,
            drafts=layout.drafts_by_request(drafts),
            positions=positions,
            logprobs_mode=self.logprobs_mode if wants_logprobs else None,
            **inputs,
        )
        return verifier.run(step) if shard is None else shard.run(verifier, step)

    def _logprobs(
        self,
        result: StepResult,
        token_ids: Tensor,
        layout: RowLayout,
        sampling: SamplingMetadata,
        first: int = 0,  # The first request of `layout`.
    ) -> LogprobsTensors | None:
        if result.logprob_logits is None:
            return None
        # One row for each entry of `token_ids`; the host drops those of the padding.
        logits = layout.by_request(result.logprob_logits).flatten(0, 1)
        as_logits = self.logprobs_mode.endswith("logits")
        scores = logits.float() if as_logits else self.sampler.compute_logprobs(logits)
        chosen = token_ids[first : first + layout.size].flatten().long().clamp_(min=0)
        count = sampling.max_num_logprobs or 0
        top = self.sampler.gather_logprobs(scores, scores.shape[1] if count < 0 else count, chosen)
        wanted = {i - first: ids for i, ids in (sampling.logprob_token_ids or {}).items() if ids}
        return _with_wanted_tokens(top, scores, wanted, layout.width) if wanted else top


def layout_in(metadata: SpecDecodeMetadata | None, size: int, device: torch.device) -> RowLayout:
    counts = [count + 1 for count in metadata.num_draft_tokens] if metadata else [1] * size
    return layout_of(counts, device)


def _with_wanted_tokens(
    top: LogprobsTensors, scores: Tensor, wanted: dict[int, list[int]], rows_per_request: int
) -> LogprobsTensors:
    """A request that names tokens gets those after its chosen one. The others keep their top.

    Requests of other ranks count for the width alone.
    """
    width = max(top.logprobs.shape[1], 1 + max(map(len, wanted.values())))
    named = np.full((len(scores) // rows_per_request, width), -1)
    for index in wanted.keys() & range(len(named)):
        named[index, 1 : 1 + len(wanted[index])] = wanted[index]
    by_row = upload(named.repeat(rows_per_request, axis=0), scores.device)
    top_ids = torch.nn.functional.pad(top.logprob_token_ids, (0, width - top.logprobs.shape[1]))
    ids = torch.where(by_row < 0, top_ids.long(), by_row)
    return top._replace(logprob_token_ids=ids.int(), logprobs=scores.gather(1, ids))


@cache
def _default_verifier(vocab: int, dtype: torch.dtype, device: torch.device) -> Verifier:
    has_nan = device.type != "npu" or device_has_nan()
    warmup = WarmupSpec(method="standard", draft_dtype=torch.float32, grammar_masks=False)
    return Verifier(
        choose_backend("auto", vocab, dtype, device, has_nan=has_nan, warmup=warmup).backend
    )
