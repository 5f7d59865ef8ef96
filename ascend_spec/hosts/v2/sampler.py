"""The host's rejection sampler class, on top of the plugin's verification."""

import itertools
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.sampling_params import SamplingParams
from vllm.v1.worker.gpu.input_batch import InputBatch, get_num_sampled_and_rejected
from vllm.v1.worker.gpu.sample.output import SamplerOutput
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler, gather_draft_sampled

from ascend_spec.hosts.draft_sampler import DraftSampler
from ascend_spec.hosts.faults import nan_rows
from ascend_spec.hosts.hooks import adopt
from ascend_spec.hosts.plan import Mixin
from ascend_spec.hosts.requests import Request, RequestBatch, SeedSource, upload
from ascend_spec.hosts.v2.nan_guard import NanBeforeGrammar
from ascend_spec.ops.interface import Backend, Method
from ascend_spec.processors import temper_and_filter


class SpecRejectionSampler(RejectionSampler):
    """Samples steps without drafts too, so that no neighbour can change a seeded request."""

    enable_adaptive_verification = False

    def __init__(
        self,
        sampler: Sampler,
        backend: Backend,
        method: Method,
        num_speculative_steps: int,
        seeds: SeedSource,
        drafts: DraftSampler | None,
        grammar: NanBeforeGrammar,
    ) -> None:
        # The base class would need a speculative config, and a `coupled` server may have none.
        self.sampler, self.backend, self.num_speculative_steps = (
            sampler,
            backend,
            num_speculative_steps,
        )
        self._method, self._seeds, self._drafts, self._grammar = method, seeds, drafts, grammar
        adopt(sampler, _DelegatingSampler)
        adopt(sampler.sampling_states, _UnfilteredStates)
        sampler.delegate = self
        self._ids = map(str, itertools.count())
        # The host's dummy runs sample for slots that hold no request.
        idle = Request("idle", SamplingParams(), 0)
        self._by_slot = [idle] * sampler.sampling_states.max_num_reqs
        self._requests: RequestBatch | None = None

    def add_request(self, slot: int, params: SamplingParams) -> None:
        if self._drafts is not None:
            self._drafts.release([self._by_slot[slot].id])
        self._by_slot[slot] = Request(next(self._ids), params, self._seeds.seed_for(params))

    def __call__(
        self, logits: Tensor, input_batch: InputBatch, draft_logits: None = None
    ) -> SamplerOutput:
        prefill_lens = self.sampler.req_states.prefill_len.gpu
        inputs, row_positions = gather_draft_sampled(
            input_batch.input_ids,
            input_batch.positions,
            input_batch.logits_indices,
            input_batch.expanded_idx_mapping,
            input_batch.expanded_local_pos,
            prefill_lens,
        )
        requests = self._current_requests(input_batch, logits)
        drafts, bounds, first_positions = self._by_request(input_batch, inputs, row_positions)
        batch = requests.at(first_positions + 1)
        edited = self._edit(logits, input_batch, inputs, row_positions)
        q = self._drafts.distributions(requests) if self._drafts else None
        result = self.backend.verify(edited, bounds, drafts, batch, q)
        emitted = result.num_accepted + 1
        if self._drafts is not None:
            self._drafts.prepare(requests, batch.positions + emitted)

        # The engine hangs on a request with no token; the scheduler withholds this filler.
        result.token_ids[:, 0].clamp_(min=0)
        num_sampled, logprobs = emitted.int(), None
        if dims := self.sampler.get_logprobs_dims(input_batch.idx_mapping_np):
            if self.sampler.logprobs_mode.startswith("processed"):
                logits = self._processed(edited, requests, input_batch)
            logprobs = self._get_logprobs_tensors(
                result.token_ids,
                num_sampled,
                logits,
                input_batch.cu_num_logits,
                input_batch.cu_num_logits_np,
                input_batch.expanded_idx_mapping,
                dims,
            )
        num_sampled, num_rejected = get_num_sampled_and_rejected(
            num_sampled,
            input_batch.seq_lens,
            input_batch.cu_num_logits,
            input_batch.idx_mapping,
            prefill_lens,
        )
        return SamplerOutput(result.token_ids, logprobs, result.fault, num_sampled, num_rejected)

    def _current_requests(self, input_batch: InputBatch, logits: Tensor) -> RequestBatch:
        requests = [self._by_slot[slot] for slot in input_batch.idx_mapping_np.tolist()]
        if self._requests is None or self._requests.ids != [own.id for own in requests]:
            self._requests = RequestBatch(requests, self._method, logits.shape[1], logits.device)
        return self._requests

    def _by_request(
        self, input_batch: InputBatch, inputs: Tensor, positions: Tensor
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        """The drafts as [B, K], the row bounds if ragged, and each first row's position."""
        size = input_batch.num_reqs
        width = 1 if len(inputs) == size else self.num_speculative_steps + 1
        if len(inputs) == size * width:
            return inputs.view(size, width)[:, 1:], None, positions[::width]
        bounds = input_batch.cu_num_logits_np
        # Entries past a request's own drafts are its neighbour's; the bounds rule them out.
        rows = upload(
            (bounds[:-1, None] + np.arange(width)).clip(max=len(inputs) - 1), inputs.device
        )
        return inputs[rows[:, 1:]], input_batch.cu_num_logits, positions[rows[:, 0]]

    def _edit(
        self, logits: Tensor, input_batch: InputBatch, inputs: Tensor, positions: Tensor
    ) -> Tensor:
        """The host's penalties, bias and masks, on an fp32 copy only if a request has any."""
        edited = self.sampler.apply_sampling_params(
            logits,
            input_batch.expanded_idx_mapping,
            input_batch.idx_mapping,
            input_batch.idx_mapping_np,
            positions,
            inputs,
            input_batch.expanded_local_pos,
            input_batch.seq_lens_cpu_upper_bound.numpy(),
            skip_top_k_top_p=True,
        )
        has_nan = self._grammar.take_nan_rows()
        if has_nan is None and edited is not logits:
            has_nan = nan_rows(logits)
        if has_nan is not None:
            edited[:, 0].masked_fill_(has_nan, torch.nan)
        return edited

    def _processed(self, logits: Tensor, requests: RequestBatch, input_batch: InputBatch) -> Tensor:
        owners = np.repeat(np.arange(input_batch.num_reqs), np.diff(input_batch.cu_num_logits_np))
        rows = requests.repeated(upload(owners, logits.device))
        cuts = self.backend.summarise(logits[:, None], rows)[..., 1]
        return temper_and_filter(logits[:, None], rows.temperature, cuts)[:, 0]


class _DelegatingSampler(Mixin):
    """The host's plain sampler keeps each request's state, and leaves the drawing to us."""

    delegate: SpecRejectionSampler

    def add_request(self, req_idx: int, sampling_params: SamplingParams) -> None:
        super().add_request(req_idx, sampling_params)
        self.delegate.add_request(req_idx, sampling_params)

    def __call__(self, logits: Tensor, input_batch: InputBatch) -> SamplerOutput:
        return self.delegate(logits, input_batch)


class _UnfilteredStates(Mixin):
    """Temperature and the filters apply inside verification, so they need no copy of the logits."""

    def add_request(self, req_idx: int, sampling_params: SamplingParams) -> bool:
        super().add_request(req_idx, sampling_params)
        return False

    def masks_logits(self, req_idx: int) -> bool:
        return False

    def apply_temperature(self, *args: Any) -> None:
        pass

    def apply_min_p(self, *args: Any) -> None:
        pass
