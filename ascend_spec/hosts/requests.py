"""The sampling parameters of the requests in the host's batch, on the device."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike
from torch import Tensor
from vllm.config import VllmConfig
from vllm.sampling_params import SamplingParams

from ascend_spec.batch import SamplingBatch, to_device
from ascend_spec.ops.interface import Batch, Method


def upload(values: ArrayLike, device: torch.device, dtype: DTypeLike = np.int64) -> Tensor:
    """Copy to the device without waiting for the work that is queued there."""
    return to_device(torch.from_numpy(np.asarray(values, dtype=dtype)), device)


class SeedSource:
    """TP ranks see the same requests in the same order, so they draw the same seeds."""

    def __init__(self, vllm_config: VllmConfig) -> None:
        replica = vllm_config.parallel_config.data_parallel_index
        self._random = random.Random(f"{vllm_config.model_config.seed}/{replica}")

    def seed_for(self, params: SamplingParams) -> int:
        return self._random.getrandbits(63) if params.seed is None else params.seed


@dataclass(frozen=True)
class Request:
    id: str
    params: SamplingParams
    seed: int
    num_prompt_tokens: int = 0
    output_token_ids: Sequence[int] = ()  # The host's own list, which it keeps up to date.


class RequestBatch:
    """Valid for as long as the same requests stand in the same rows."""

    def __init__(
        self,
        requests: Sequence[Request],
        method: Method,
        vocab: int,
        device: torch.device,
        max_unconfirmed_tokens: int = 0,
    ) -> None:
        self.requests = requests
        self.ids = [request.id for request in requests]
        self.max_unconfirmed_tokens = max_unconfirmed_tokens
        params = [request.params for request in requests]
        self.biased = [row for row, own in enumerate(params) if own.logit_bias]
        self.with_min_tokens = [row for row, own in enumerate(params) if own.min_tokens]
        self.with_grammar = [own.structured_outputs is not None for own in params]
        self.penalised = [
            row
            for row, own in enumerate(params)
            if own.frequency_penalty or own.presence_penalty or own.repetition_penalty != 1
        ]
        self.restricted = [row for row, own in enumerate(params) if own.allowed_token_ids]
        self._vocab, self._device = vocab, device

        cpu = torch.device("cpu")
        seeds = upload([(own.seed + 2**63) % 2**64 - 2**63 for own in requests], cpu)
        # vLLM admits values that fp32 cannot hold; none may fail the whole batch here.
        limits = np.finfo(np.float32)
        temperatures = np.nan_to_num([own.temperature for own in params]).clip(0, limits.max)
        self._batch = SamplingBatch(
            temperature=upload(temperatures, cpu, np.float32),
            seeds=seeds,
            positions=torch.zeros_like(seeds),
            top_k=upload([own.top_k if 0 < own.top_k < vocab else 0 for own in params], cpu),
            top_p=upload([max(own.top_p, float(limits.tiny)) for own in params], cpu, np.float32),
            min_p=upload([own.min_p for own in params], cpu, np.float32),
            method=method,
        ).to(device)

    def at(self, positions: Tensor) -> Batch:
        """The batch for a step whose first new tokens stand at `positions`."""
        return replace(self._batch, positions=positions)

    def repeated(self, owners: Tensor) -> Batch:
        """The batch with an entry for each of `owners`."""
        columns = {name: own for name, own in vars(self._batch).items() if isinstance(own, Tensor)}
        return replace(self._batch, **{name: own[owners] for name, own in columns.items()})  # type: ignore[arg-type]

    @cached_property
    def not_allowed(self) -> Tensor:
        """[restricted, V]. The host's own mask stays behind when its request changes rows."""
        masks = np.ones((len(self.restricted), self._vocab), np.bool_)
        for mask, row in zip(masks, self.restricted, strict=True):
            mask[self.requests[row].params.allowed_token_ids] = False
        return upload(masks, self._device, np.bool_)
