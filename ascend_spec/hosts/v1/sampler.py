"""Implements the host's rejection sampler class on top of the plugin's step."""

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

from ascend_spec.hosts.v1.sampling_metadata import requests_in
from ascend_spec.hosts.worker.device import device_has_nan
from ascend_spec.ops.torch_backend.forms import flat_places, store
from ascend_spec.sampling.batch import upload
from ascend_spec.step.drafts import distributions_from
from ascend_spec.step.inputs import StepInputs, StepResult
from ascend_spec.step.layout import RowLayout, layout_of
from ascend_spec.step.logprobs import with_named_tokens
from ascend_spec.step.requests import RequestBatch
from ascend_spec.step.sharding import Shard
from ascend_spec.step.verifier import Verifier
from ascend_spec.trial.backends import choose_backend
from ascend_spec.trial.warmup import WarmupSpec


class SpecRejectionSampler(AscendRejectionSampler):
    """Stands in for the host's class. The engine, which knows its requests, calls `step`."""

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
        target_logits = logits[metadata.target_logits_indices]
        store(rows, upload(np.flatnonzero(~is_bonus), device), target_logits)
        store(rows, upload(np.flatnonzero(is_bonus)[: len(bonus_logits)], device), bonus_logits)

        requests = requests_in(sampling_metadata, layout.num_reqs, device)
        batch = RequestBatch(requests, "standard", vocab, device)
        positions = upload([len(request.output_token_ids) for request in requests], device)
        q = None
        if draft_probs is not None and layout.rows_per_req > 1:
            temperature = batch.at(positions).temperature
            q = distributions_from(layout.drafts_by_request(draft_probs), temperature)
        inputs = {"requests": batch, "layout": layout, "positions": positions, "q": q}
        result = self._verify(metadata, rows, sampling_metadata, None, **inputs)

        token_ids = result.token_ids.int()
        # The step has drawn the bonus token as the stock sampler would. Any other keeps its say.
        if getattr(type(self.sampler), "forward", None) is not Sampler.forward:
            plain = replace(sampling_metadata, max_num_logprobs=None, logprob_token_ids=None)
            bonus = self.sampler(bonus_logits, plain, predict_bonus_token=True).sampled_token_ids
            last = upload(layout.counts[:, None] - 1, device)
            reached = token_ids.gather(1, last) >= 0
            bonus = torch.where(reached, bonus.view(-1, 1), -1).int()
            store(token_ids.view(-1), flat_places(last, token_ids.shape[1]), bonus)
        token_ids.masked_fill_(result.faults[:, None] != 0, -1)
        return SamplerOutput(
            token_ids, self._logprobs(result, token_ids, layout, sampling_metadata)
        )

    def step(
        self,
        metadata: SpecDecodeMetadata | None,
        logits: Tensor,
        sampling: SamplingMetadata,
        requests: RequestBatch,
        positions: Tensor,
        shard: Shard | None = None,  # If given, `logits` holds only its rows.
        **inputs: Any,
    ) -> tuple[SamplerOutput, Tensor]:
        """Returns the tokens, and each request's fault. `inputs` are further `StepInputs`."""
        layout = layout_in(metadata, len(requests.ids), requests.device)
        inputs |= {"requests": requests, "layout": layout, "positions": positions}
        result = self._verify(metadata, logits, sampling, shard, **inputs)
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
        shard: Shard | None,
        **inputs: Any,
    ) -> StepResult:
        drafts = metadata.draft_token_ids if metadata else logits.new_empty(0, dtype=torch.int32)
        wants_logprobs = sampling.max_num_logprobs is not None or sampling.logprob_token_ids
        verifier = self.verifier or _default_verifier(logits.shape[1], logits.dtype, logits.device)
        step = StepInputs(
            logits=logits,
            drafts=inputs["layout"].drafts_by_request(drafts),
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
        sampler: Sampler = self.sampler
        # One row for each entry of `token_ids`; the host drops those of the padding.
        logits = layout.by_request(result.logprob_logits).flatten(0, 1)
        as_logits = self.logprobs_mode.endswith("logits")
        scores = logits.float() if as_logits else sampler.compute_logprobs(logits)
        chosen = token_ids[first : first + layout.num_reqs].flatten().long().clamp_(min=0)
        count = sampling.max_num_logprobs or 0
        top = sampler.gather_logprobs(scores, scores.shape[1] if count < 0 else count, chosen)
        wanted = {i - first: ids for i, ids in (sampling.logprob_token_ids or {}).items() if ids}
        if not wanted:
            return top
        ids = with_named_tokens(top.logprob_token_ids, wanted, layout.rows_per_req)
        return top._replace(logprob_token_ids=ids.int(), logprobs=scores.gather(1, ids))


def layout_in(
    metadata: SpecDecodeMetadata | None, num_reqs: int, device: torch.device
) -> RowLayout:
    counts = [count + 1 for count in metadata.num_draft_tokens] if metadata else [1] * num_reqs
    return layout_of(counts, device)


@cache
def _default_verifier(vocab: int, dtype: torch.dtype, device: torch.device) -> Verifier:
    has_nan = device.type != "npu" or device_has_nan()
    warmup = WarmupSpec(method="standard", draft_dtype=torch.float32, grammar_masks=False)
    return Verifier(
        choose_backend("auto", vocab, dtype, device, has_nan=has_nan, warmup=warmup).backend
    )
