"""Holds the requests of a batch, and their sampling parameters on the device."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ascend_spec.ops.interface import GREEDY_BELOW, Batch, Method
from ascend_spec.ops.noise import MAX_DRAFTS
from ascend_spec.sampling.batch import SamplingBatch, upload
from ascend_spec.step.thinking import ThinkingBudget


@dataclass(frozen=True, kw_only=True, eq=False)
class Request:
    """Describes one request. Keep the object from step to step: the verifier has its history."""

    id: str
    seed: int
    seeded: bool = False  # Whether the client chose the seed, and expects it to repeat.
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    has_grammar: bool = False
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[Sequence[int]] = ()
    min_tokens: int = 0
    stop_token_ids: Collection[int] = ()
    num_prompt_tokens: int = 0  # A prompt of embeddings has a length, but no ids.
    prompt_token_ids: Sequence[int] = ()
    output_token_ids: Sequence[int] = ()  # The host's list, which it keeps up to date.
    thinking: ThinkingBudget | None = None

    @property
    def draws(self) -> bool:
        return self.temperature >= GREEDY_BELOW

    @property
    def is_always_coupled(self) -> bool:
        """Returns whether its drafts can have no q, on a server that chooses the kind of draft.

        The policy reads a clock, which must not change a seeded text. And the scheduler drops the
        drafts that a grammar forbids, which would bias the output if they were verified by their q.
        """
        return self.seeded or self.has_grammar

    @property
    def penalised(self) -> bool:
        return bool(self.frequency_penalty or self.presence_penalty or self.repetition_penalty != 1)


class RequestBatch:
    """Holds a step's requests. It is valid while the same ones stand in the same order.

    Under asynchronous scheduling `output_token_ids` may end in placeholders for tokens that the
    device then rejects; `max_unconfirmed_tokens` bounds their number.
    """

    def __init__(
        self,
        requests: Sequence[Request],
        method: Method,
        vocab: int,
        device: torch.device,
        max_unconfirmed_tokens: int = 0,
        max_model_len: int | None = None,
    ) -> None:
        self.requests, self.vocab, self.device = requests, vocab, device
        self.ids = [request.id for request in requests]
        self.max_unconfirmed_tokens, self._max_model_len = max_unconfirmed_tokens, max_model_len
        # For each kind of edit, the indices of the requests that have it.
        numbered = list(enumerate(requests))
        self.restricted = [i for i, request in numbered if request.allowed_token_ids is not None]
        self.with_bad_words = [i for i, request in numbered if request.bad_words]
        self.with_min_tokens = [i for i, request in numbered if request.min_tokens]
        self.biased = [i for i, request in numbered if request.logit_bias]
        self.budgeted = [i for i, request in numbered if request.thinking]
        self.penalised = [i for i, request in numbered if request.penalised]
        self.has_seeded_draws = any(request.seeded and request.draws for request in requests)
        batch = _sampling_batch(requests, method, vocab).to(device)
        # Positions run ahead of the tokens that are confirmed.
        last = max_model_len and max_model_len + max_unconfirmed_tokens + MAX_DRAFTS
        is_unit = all(request.temperature == 1 for request in requests if request.draws)
        hints = replace(batch.hints, max_position=last, unit_temperature=is_unit)
        self._batch = batch.changed(hints=hints)
        self._memo: dict[object, object] = {}
        self._coupled: dict[frozenset[str], Tensor | bool] = {}
        self._parts: dict[tuple[int, int], RequestBatch] = {}

    @cached_property
    def seeded(self) -> Tensor:
        return upload([request.seeded for request in self.requests], self.device)

    def coupled(self, coupled_request_ids: frozenset[str]) -> Tensor | bool:
        """Returns who is under `coupled` where rules mix: [B] flags, or one for all that draw."""
        if coupled_request_ids not in self._coupled:
            flags = [r.is_always_coupled or r.id in coupled_request_ids for r in self.requests]
            kinds = {flag for flag, r in zip(flags, self.requests, strict=True) if r.draws}
            self._coupled[coupled_request_ids] = (
                upload(flags, self.device) if len(kinds) > 1 else any(kinds)
            )
        return self._coupled[coupled_request_ids]

    def part(self, first: int, last: int) -> "RequestBatch":
        if (first, last) not in self._parts:
            settings = self._batch.method, self.vocab, self.device, self.max_unconfirmed_tokens
            self._parts[first, last] = RequestBatch(
                self.requests[first:last], *settings, self._max_model_len
            )
        return self._parts[first, last]

    def at(self, positions: Tensor, **changes: Method) -> Batch:
        """Returns the batch for a step whose first new tokens stand at `positions`."""
        return self._batch.changed(positions=positions, memo=self._memo, **changes)

    def repeated(self, indices: Tensor) -> Batch:
        """Returns the batch with an entry for each of `indices`."""
        columns = vars(self._batch).items()
        taken = {name: column[indices] for name, column in columns if isinstance(column, Tensor)}
        return replace(self._batch, **taken)  # type: ignore[arg-type]


def _sampling_batch(requests: Sequence[Request], method: Method, vocab: int) -> SamplingBatch:
    """Returns the parameters, fitted to int64 and fp32. vLLM admits values beyond those."""
    cpu, limits = torch.device("cpu"), np.finfo(np.float32)
    seeds = upload([(request.seed + 2**63) % 2**64 - 2**63 for request in requests], cpu)
    temperatures = np.nan_to_num([request.temperature for request in requests]).clip(0, limits.max)
    top_ks = [request.top_k if 0 < request.top_k < vocab else 0 for request in requests]
    top_ps = [max(request.top_p, float(limits.tiny)) for request in requests]
    return SamplingBatch(
        temperature=upload(temperatures, cpu, np.float32),
        seeds=seeds,
        positions=torch.zeros_like(seeds),
        top_k=upload(top_ks, cpu),
        top_p=upload(top_ps, cpu, np.float32),
        min_p=upload([request.min_p for request in requests], cpu, np.float32),
        method=method,
    )
