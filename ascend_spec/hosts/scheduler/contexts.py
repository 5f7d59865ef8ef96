"""Tells the workers each request's context for lookup, once. They add later tokens themselves.

It comes from here because under asynchronous scheduling a worker's CPU never sees those tokens.
"""

from collections.abc import Mapping

import numpy as np
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request, RequestStatus

from ascend_spec.hosts import traits
from ascend_spec.hosts.messages import LookupOrder
from ascend_spec.hosts.planning.plan import Plan
from ascend_spec.ops.interface import GREEDY_BELOW, MAX_RING_SIZE
from ascend_spec.step.lookup import NO_TOKEN


class ContextSlots:
    def __init__(self, plan: Plan, max_num_reqs: int) -> None:
        self._plan, self._max_num_reqs = plan, max_num_reqs
        self._slots: dict[str, int] = {}
        self._replaceable: set[str] = set()

    def clear(self) -> None:
        """Forgets all contexts, as the workers will miss this step's tokens."""
        self._slots.clear()
        self._replaceable.clear()

    def order_for(
        self, step: SchedulerOutput, requests: Mapping[str, Request], replaces: bool
    ) -> LookupOrder | None:
        """Returns the step's order. Call it once the step's tokens count as computed."""
        # These may have other tokens than the workers hold. The last are computed again, as after
        # a failure to load their KV.
        changed = [request.req_id for request in step.scheduled_new_reqs]
        if traits.V1_RUNNER.holds():  # Later, a resumed request counts as new.
            changed += step.scheduled_cached_reqs.resumed_req_ids
        drafts, scheduled = step.scheduled_spec_decode_tokens, step.num_scheduled_tokens.items()
        changed += [name for name, count in scheduled if count > 1 + len(drafts.get(name, ()))]
        for name in changed:
            self._release(name)
        joining = [
            request
            for name in step.num_scheduled_tokens
            if name not in self._slots and self._joins(request := requests[name])
        ]
        new_contexts = self._admit(joining, requests) if joining else {}
        if self._slots.keys().isdisjoint(step.num_scheduled_tokens):
            return None
        return LookupOrder({**self._slots}, new_contexts, {*self._replaceable} if replaces else ())

    def _joins(self, request: Request) -> bool:
        if request.sampling_params is None or request.is_prefill_chunk:
            return False
        return self._plan.has_lookup_shapes or self._is_replaceable(request)

    def _is_replaceable(self, request: Request) -> bool:
        """Returns False if the policy, which follows the whole traffic, could change its text."""
        params = request.sampling_params
        return params.temperature < GREEDY_BELOW or not self._plan.needs_repeatable_drafts(
            params.seed is not None, params.structured_outputs is not None
        )

    def _admit(
        self, joining: list[Request], requests: Mapping[str, Request]
    ) -> dict[int, np.ndarray]:
        for name in [*self._slots]:
            if name not in requests or requests[name].status != RequestStatus.RUNNING:
                self._release(name)
        free = sorted(set(range(self._max_num_reqs)).difference(self._slots.values()))
        new_contexts = {}
        for request, slot in zip(joining, free, strict=False):
            self._slots[request.request_id], new_contexts[slot] = slot, context_of(request)
            if self._is_replaceable(request):
                self._replaceable.add(request.request_id)
        return new_contexts

    def _release(self, name: str) -> None:
        self._slots.pop(name, None)
        self._replaceable.discard(name)


def context_of(request: Request) -> np.ndarray:
    """Returns its latest tokens, with `NO_TOKEN` in the places of images and embeddings."""
    first = max(request.num_tokens - MAX_RING_SIZE, 0)
    tokens = np.array(request.all_token_ids[first:], np.int32)
    in_prompt = tokens[: max(request.num_prompt_tokens - first, 0)]
    if request.prompt_token_ids is None:
        in_prompt[:] = NO_TOKEN
    elif (is_token := request.prompt_is_token_ids) is not None:
        in_prompt[: len(is_token[first:])][np.logical_not(is_token[first:])] = NO_TOKEN
    for feature in request.mm_features:
        start = feature.mm_position.offset - first
        tokens[max(start, 0) : max(start + feature.mm_position.length, 0)] = NO_TOKEN
    return tokens
