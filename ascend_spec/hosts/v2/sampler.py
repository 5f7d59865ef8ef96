"""Implements the host's rejection sampler class on top of the plugin's step."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from vllm.sampling_params import SamplingParams
from vllm.v1.worker.gpu.input_batch import InputBatch, get_num_sampled_and_rejected
from vllm.v1.worker.gpu.sample.output import SamplerOutput
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.sample.states import SamplingStates
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler, gather_draft_sampled

from ascend_spec.hosts.messages import SpecStepConfig
from ascend_spec.hosts.patching import Mixin, inject_mixin, override
from ascend_spec.hosts.v2.edits import HostEditor
from ascend_spec.hosts.worker.sampling_params import describe
from ascend_spec.ops.interface import Method
from ascend_spec.ops.torch_backend.forms import store
from ascend_spec.ops.torch_backend.tiles import indices
from ascend_spec.step.inputs import StepInputs
from ascend_spec.step.layout import DeviceRowLayout, RowLayout, layout_of
from ascend_spec.step.requests import Request, RequestBatch
from ascend_spec.step.verifier import Verifier


@dataclass(kw_only=True)
class OutputWithFaults(SamplerOutput):
    faults: Tensor


class SpecRejectionSampler(RejectionSampler):
    enable_adaptive_verification = False

    def __init__(
        self,
        sampler: Sampler,
        verifier: Verifier,
        method: Method,
        max_drafts: int,
        take_nan_rows: Callable[[], Tensor | None],
        sharded: bool = False,  # If so, it is called with this rank's share of the requests.
        step_config: Callable[[], SpecStepConfig] = SpecStepConfig,
    ) -> None:
        # The base class would need a speculative config, and a `coupled` server may have none.
        self.sampler, self.verifier, self.num_speculative_steps = sampler, verifier, max_drafts
        self._slots = RequestSlots(
            sampler.sampling_states.max_num_reqs, method, sampler.req_states.max_model_len
        )
        self._take_nan_rows, self._step_config = take_nan_rows, step_config
        self._sharded, self._editor = sharded, HostEditor(sampler)
        inject_mixin(sampler.sampling_states, _UnfilteredStates)
        inject_mixin(sampler, _DelegatingSampler).delegate_to(self)

    def add_request(self, slot: int, params: SamplingParams) -> None:
        gone = self._slots.replace(slot, params)
        if self.verifier.draft_sampler is not None:
            self.verifier.draft_sampler.release([gone.id])

    def __call__(
        self, logits: Tensor, input_batch: InputBatch, draft_logits: None = None
    ) -> SamplerOutput:
        batch, sampler, device = input_batch, self.sampler, logits.device
        prefill_lens = sampler.req_states.prefill_len.gpu
        slots, row_slots = batch.idx_mapping_np, batch.expanded_idx_mapping
        inputs, positions = gather_draft_sampled(
            batch.input_ids,
            batch.positions,
            batch.logits_indices,
            row_slots,
            batch.expanded_local_pos,
            prefill_lens,
        )
        layout, logprobs_dims = self._layout_of(batch, device), sampler.get_logprobs_dims(slots)
        result = (self.verifier.verify if self._sharded else self.verifier.run)(
            StepInputs(
                requests=self._slots.batch_of(slots.tolist(), logits.shape[1], device),
                layout=layout,
                logits=logits,
                drafts=layout.by_request(inputs)[:, 1:],
                positions=layout.by_request(positions)[:, 0] + 1,
                nan_rows=self._take_nan_rows(),
                editor=partial(self._editor.edits, batch, inputs, positions),
                given_tokens=self._step_config().given_tokens_by_index(batch.req_ids),
                logprobs_mode=sampler.logprobs_mode if logprobs_dims else None,
            )
        )
        emitted = torch.add(result.num_accepted, 1, out=torch.empty_like(result.faults))
        logprobs = logprobs_dims and self._get_logprobs_tensors(
            result.token_ids,
            emitted,
            result.logprob_logits,
            batch.cu_num_logits,
            batch.cu_num_logits_np,
            row_slots,
            logprobs_dims,
        )
        counts = get_num_sampled_and_rejected(
            emitted, batch.seq_lens, batch.cu_num_logits, batch.idx_mapping, prefill_lens
        )
        by_row = None
        if self._sharded:  # The host gathers no other number, and sums these by request.
            by_row = torch.zeros_like(inputs, dtype=torch.int32)
            store(by_row, layout.bounds[:-1], result.faults)
        return OutputWithFaults(result.token_ids, logprobs, by_row, *counts, faults=result.faults)

    def _layout_of(self, batch: InputBatch, device: torch.device) -> RowLayout:
        bounds, num_rows = batch.cu_num_logits_np, len(batch.logits_indices)
        rows_per_req = 1 if num_rows == batch.num_reqs else self.num_speculative_steps + 1
        if self.enable_adaptive_verification and bounds[-1] != num_rows:
            return DeviceRowLayout(batch.cu_num_logits, num_rows, rows_per_req)
        return layout_of((bounds[1:] - bounds[:-1]).tolist(), device, rows_per_req)

    def with_all_shares(self, gathered: SamplerOutput, batch: InputBatch) -> OutputWithFaults:
        """Returns a sharded step's whole output, and prepares the drafts of all its requests."""
        if self.verifier.draft_sampler is not None:
            vocab, device = self.sampler.req_states.vocab_size, gathered.num_sampled.device
            requests = self._slots.batch_of(batch.idx_mapping_np.tolist(), vocab, device)
            inputs_at = batch.positions[batch.logits_indices[batch.cu_num_logits[:-1]]]
            self.verifier.prepare_drafts(requests, inputs_at + 1, gathered.num_sampled - 1)
        parts = {field.name: getattr(gathered, field.name) for field in fields(gathered)}
        if self._step_config().lookup:  # It reads the padding, and the host pads a share with 0.
            tokens, counts = gathered.sampled_token_ids, gathered.num_sampled[:, None]
            is_token = indices(tokens.shape[1], tokens.device, counts.dtype) < counts
            parts["sampled_token_ids"] = torch.where(is_token, tokens, -1)
        return OutputWithFaults(**parts, faults=gathered.num_nans)


class _DelegatingSampler(Mixin):
    """Lets the host's plain sampler keep each request's state, and leave the drawing to us."""

    HOST = Sampler

    def delegate_to(self, delegate: SpecRejectionSampler) -> None:
        self._delegate = delegate

    @override
    def add_request(self, req_idx: int, sampling_params: SamplingParams) -> None:
        super().add_request(req_idx, sampling_params)
        self._delegate.add_request(req_idx, sampling_params)

    @override
    def __call__(self, logits: Tensor, input_batch: InputBatch) -> SamplerOutput:
        return self._delegate(logits, input_batch)


class _UnfilteredStates(Mixin):
    """Leaves temperature and the filters to verification, where they need no copy of the logits."""

    HOST = SamplingStates

    @override
    def add_request(self, req_idx: int, sampling_params: SamplingParams) -> bool:
        super().add_request(req_idx, sampling_params)
        return False

    @override
    def masks_logits(self, req_idx: int) -> bool:
        return False

    @override
    def apply_temperature(self, *args: Any, **kwargs: Any) -> None:
        pass

    @override
    def apply_min_p(self, *args: Any, **kwargs: Any) -> None:
        pass


class RequestSlots:
    """Keeps the step's requests by the slot that the host gives to each."""

    def __init__(self, count: int, method: Method, max_model_len: int) -> None:
        self._method, self._ids = method, map(str, itertools.count())
        # The host's dummy runs sample for slots that hold no request.
        self._by_slot = [Request(id="idle", seed=0)] * count
        # Under sharded sampling a step has two batches: this rank's share, and all.
        self._batch_of = lru_cache(maxsize=2)(partial(RequestBatch, max_model_len=max_model_len))

    def replace(self, slot: int, params: SamplingParams) -> Request:
        """Puts a new request in the slot, and returns the one that had it."""
        gone = self._by_slot[slot]
        self._by_slot[slot] = describe(next(self._ids), params)
        return gone

    def batch_of(self, slots: list[int], vocab: int, device: torch.device) -> RequestBatch:
        requests = tuple(map(self._by_slot.__getitem__, slots))
        return self._batch_of(requests, self._method, vocab, device)
