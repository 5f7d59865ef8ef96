"""Keeps the step's requests in line with the runner's input batch."""

from collections.abc import Mapping

import numpy as np
import torch
from vllm.config import VllmConfig
from vllm.sampling_params import SamplingParams
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.worker.gpu_input_batch import CachedRequestState
from vllm_ascend.worker.npu_input_batch import NPUInputBatch

from ascend_spec.hosts.worker.sampling_params import describe
from ascend_spec.ops.interface import Method
from ascend_spec.step.inputs import GrammarMask
from ascend_spec.step.layout import RowLayout
from ascend_spec.step.requests import Request, RequestBatch
from ascend_spec.step.thinking import ThinkingBudget


class RequestTracker:
    def __init__(self, vllm_config: VllmConfig, rule: Method, device: torch.device) -> None:
        self._rule, self._device = rule, device
        self._max_unconfirmed_tokens = 2 * (vllm_config.num_speculative_tokens + 1)
        self._max_model_len = vllm_config.model_config.max_model_len
        self._reasoning = vllm_config.reasoning_config
        self._described: dict[str, Request] = {}
        self._metadata = None

    def forget_changed(self, step: SchedulerOutput) -> None:
        """Forgets the requests that may come back with another output, or with further input."""
        arrivals = [request.req_id for request in step.scheduled_new_reqs]
        resumed = step.scheduled_cached_reqs.resumed_req_ids
        for request_id in (*step.finished_req_ids, *resumed, *arrivals):
            self._described.pop(request_id, None)

    def current(
        self, batch: NPUInputBatch, states: Mapping[str, CachedRequestState]
    ) -> RequestBatch:
        """Returns the batch's requests. They are rebuilt when the host rebuilds its metadata."""
        if batch.sampling_metadata is not self._metadata:
            self._metadata = batch.sampling_metadata
            requests = [self._describe(states[request_id]) for request_id in batch.req_ids]
            limits = self._max_unconfirmed_tokens, self._max_model_len
            self._requests = RequestBatch(
                requests, self._rule, batch.vocab_size, self._device, *limits
            )
            batch.generators.clear()  # Nothing draws from them, so the host must not rewind them.
        return self._requests

    def _describe(self, state: CachedRequestState) -> Request:
        known = self._described.get(state.req_id)
        # The host replaces the list when a request comes back to the batch.
        if known is None or known.output_token_ids is not state.output_token_ids:
            known = self._described[state.req_id] = describe(
                state.req_id,
                state.sampling_params,
                num_prompt_tokens=state.num_prompt_tokens,
                prompt_token_ids=state.prompt_token_ids or (),
                output_token_ids=state.output_token_ids,
                thinking=self._thinking_budget(state.sampling_params),
            )
        return known

    def _thinking_budget(self, params: SamplingParams) -> ThinkingBudget | None:
        budget, marks = params.thinking_token_budget, self._reasoning
        if budget is None or marks is None:
            return None
        start, end = marks.reasoning_start_token_ids, marks.reasoning_end_token_ids
        return ThinkingBudget(budget, start, end) if start and end and budget >= 0 else None


def grammar_mask(
    grammar: GrammarOutput, step: SchedulerOutput, indices: Mapping[str, int], layout: RowLayout
) -> GrammarMask | None:
    """Returns this batch's masks by row. The scheduler sends one for each draft, and one more."""
    rows: list[int] = []
    for request_id in grammar.structured_output_request_ids:
        count = 1 + len(step.scheduled_spec_decode_tokens.get(request_id, ()))
        index = indices.get(request_id)
        rows += [-1 if index is None else layout.starts[index] + i for i in range(count)]
    in_batch = np.greater_equal(rows, 0)
    if not in_batch.any():
        return None
    return GrammarMask(np.compress(in_batch, rows), grammar.grammar_bitmask[: len(rows)][in_batch])
