"""Keeps the step's requests by the slot that the host gives to each."""

import itertools
from functools import lru_cache

import torch
from vllm.sampling_params import SamplingParams

from ascend_spec.hosts.worker.sampling_params import describe
from ascend_spec.ops.interface import Method
from ascend_spec.step.requests import Request, RequestBatch


class RequestSlots:
    def __init__(self, count: int, method: Method) -> None:
        self._method, self._ids = method, map(str, itertools.count())
        # The host's dummy runs sample for slots that hold no request.
        self._by_slot = [Request(id="idle", seed=0)] * count
        # Under sharded sampling a step has two batches: this rank's share, and all.
        self._batch_of = lru_cache(maxsize=2)(RequestBatch)

    def replace(self, slot: int, params: SamplingParams) -> Request:
        """Puts a new request in the slot, and returns the one that had it."""
        gone = self._by_slot[slot]
        self._by_slot[slot] = describe(next(self._ids), params)
        return gone

    def batch_of(self, slots: list[int], vocab: int, device: torch.device) -> RequestBatch:
        requests = tuple(map(self._by_slot.__getitem__, slots))
        return self._batch_of(requests, self._method, vocab, device)
