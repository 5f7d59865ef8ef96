"""The step's requests, by the slot that the host gives to each."""

import itertools

import torch
from vllm.sampling_params import SamplingParams

from ascend_spec.hosts.requests import SeedSource, describe
from ascend_spec.ops.interface import Method
from ascend_spec.step.requests import Request, RequestBatch


class RequestSlots:
    def __init__(self, count: int, method: Method, seeds: SeedSource) -> None:
        self._method, self._seeds, self._ids = method, seeds, map(str, itertools.count())
        # The host's dummy runs sample for slots that hold no request.
        self._by_slot = [Request(id="idle", seed=0)] * count
        self._batch: RequestBatch | None = None

    def replace(self, slot: int, params: SamplingParams) -> Request:
        """Returns the request that had the slot."""
        gone = self._by_slot[slot]
        self._by_slot[slot] = describe(next(self._ids), params, self._seeds.seed_for(params))
        return gone

    def batch_of(self, slots: list[int], vocab: int, device: torch.device) -> RequestBatch:
        requests = [self._by_slot[slot] for slot in slots]
        if self._batch is None or self._batch.ids != [request.id for request in requests]:
            self._batch = RequestBatch(requests, self._method, vocab, device)
        return self._batch
