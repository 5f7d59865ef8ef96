"""Defines the cases that the trial and the benchmark time, and their seeded inputs."""

from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ascend_spec.ops.interface import Backend, Batch, DraftDistributions, Method
from ascend_spec.ops.torch_backend import TorchBackend
from ascend_spec.sampling.batch import SamplingBatch
from ascend_spec.step.drafts import DraftSampler
from ascend_spec.step.inputs import GrammarMask
from ascend_spec.step.requests import Request, RequestBatch
from ascend_spec.trial.warmup import draw_drafts

_MAX_MODEL_LEN = 131_072
_INT32 = -(2**31), 2**31
_PENALTIES = {"repetition_penalty": 1.1, "frequency_penalty": 0.1, "presence_penalty": 0.1}


@dataclass(frozen=True, kw_only=True, eq=False)
class Workload:
    """Holds one step's inputs, for a sampler class that is called with no engine."""

    logits: Tensor  # [B * (K + 1), V]
    drafts: Tensor  # [B, K]
    params: list[dict[str, Any]]  # Each request's, in vLLM's spelling.
    batch: Batch  # Their filters and rule.
    histories: list[tuple[list[int], list[int]]]  # Each request's prompt and output.
    q: DraftDistributions | None = None
    allowed: np.ndarray | None = None  # [B * (K + 1), words]: a grammar's masks
    draft_logits: list[Tensor] | None = None  # K of [B, V], if the drafts are still to be drawn.

    def requests(self) -> list[Request]:
        def request(row: int, logprobs: int | None = None, **params: Any) -> Request:
            described = Request(id=str(row), **{"seed": row, **params}, seeded="seed" in params)
            prompt, output = self.histories[row]
            return replace(described, prompt_token_ids=prompt, output_token_ids=output)

        return [request(row, **params) for row, params in enumerate(self.params)]

    def request_batch(self) -> RequestBatch:
        shape = self.batch.method, self.logits.shape[1], self.logits.device
        return RequestBatch(self.requests(), *shape, max_model_len=_MAX_MODEL_LEN)

    def grammar(self) -> GrammarMask | None:
        rows = np.arange(len(self.logits))
        return None if self.allowed is None else GrammarMask(rows, self.allowed)

    def draft_sampler(self, backend: Backend) -> DraftSampler | None:
        if self.draft_logits is None:
            return None
        shape, logits = (*self.drafts.shape, self.logits.shape[1]), self.logits
        return DraftSampler(backend, self.batch.method, shape, logits.dtype, logits.device)  # type: ignore[arg-type]

    def draft(self, sampler: DraftSampler | None, into: Tensor) -> None:
        """Draws any drafts that are still to be drawn, into [B, K]."""
        for step, logits in enumerate(self.draft_logits or ()):
            assert sampler is not None
            into[:, step] = sampler.sample(logits, step, captured=False)


@dataclass(frozen=True)
class Case:
    params: dict[str, float] = field(default_factory=dict)
    seeded: bool = False
    method: Method = "standard"
    sampled_drafts: bool = False
    flat_rows: bool = False
    mixed_k: bool = False
    history: tuple[int, int] = (0, 0)  # The first request's, and the others'; 0 for no penalties.
    grammar: bool = False
    logprobs: bool = False
    drafting: bool = False

    @property
    def needs_the_step(self) -> bool:
        """Returns whether a back end alone would leave part of the work out."""
        return any([*self.history, self.grammar, self.logprobs, self.drafting])


CASES = {
    "greedy": Case({"temperature": 0.0}),
    "temperature": Case(),
    "seeded": Case(seeded=True),
    "top-k+top-p": Case({"top_k": 50, "top_p": 0.9}),
    "top-p": Case({"top_p": 0.95}),
    "sampled-drafts": Case(sampled_drafts=True),
    "block": Case(method="block", sampled_drafts=True),
    "coupled": Case(method="coupled"),
    "flat-top-p": Case({"top_p": 0.95}, flat_rows=True),
    "large-k": Case({"top_k": 2000}),
    "mixed-k": Case(mixed_k=True),
    "penalties": Case({"top_k": 20, "top_p": 0.95}, history=(4096, 4096)),
    "one-penalised": Case(history=(4096, 0)),
    "long-histories": Case(history=(32_768, 32_768)),
    "one-long-history": Case(history=(32_768, 128)),
    "grammar": Case(grammar=True),
    "logprobs": Case(logprobs=True),
    "drafting": Case({"top_p": 0.95}, drafting=True),
    "unfiltered-drafting": Case(drafting=True),
}


def make_workload(
    case: Case,
    size: int,
    num_drafts: int,
    vocab: int,
    dtype: torch.dtype,
    device: torch.device,
    distinct_rows: int = 256,
) -> Workload:
    rows, generator = size * (num_drafts + 1), torch.Generator().manual_seed(1)
    distinct = _distinct_rows(case.flat_rows, min(rows, distinct_rows), vocab, dtype).to(device)
    logits = distinct[torch.arange(rows, device=device) % len(distinct)]

    # The host's sampler relies on its engine to keep a top-k within the vocabulary.
    asked = {name: min(value, vocab) for name, value in case.params.items()}
    params: list[dict[str, Any]] = [{"temperature": 1.0, **asked} for _ in range(size)]
    if case.mixed_k:  # Spread evenly over the orders of magnitude.
        for request, share in zip(
            params, torch.rand(size, generator=generator).tolist(), strict=True
        ):
            request["top_k"] = int(vocab**share)
    columns: dict[str, Any] = {
        name: torch.tensor([request[name] for request in params]) for name in params[0]
    }
    seeds = torch.arange(size)
    batch = SamplingBatch(seeds=seeds, positions=seeds, method=case.method, **columns).to(device)
    noise = torch.randn(num_drafts, vocab, generator=generator).to(device, dtype)
    draft_logits = logits.view(size, -1, vocab)[:, :num_drafts] + noise

    first, other = (_history(length, vocab, generator) for length in case.history)
    histories = [first] + [other] * (size - 1)
    for seed, (request, (prompt, _)) in enumerate(zip(params, histories, strict=True)):
        request |= _PENALTIES if prompt else {}
        request |= {"seed": seed} if case.seeded else {}
        request |= {"logprobs": min(5, vocab)} if case.logprobs else {}
    drafts = draft_logits.argmax(2).int()
    work = Workload(logits=logits, drafts=drafts, params=params, batch=batch, histories=histories)
    if case.grammar:  # It allows half of the tokens.
        shape = rows, -(-vocab // 32)
        return replace(work, allowed=np.random.default_rng(0).integers(*_INT32, shape, np.int32))
    if case.drafting:
        return replace(work, draft_logits=[rows.contiguous() for rows in draft_logits.unbind(1)])
    if not case.sampled_drafts:
        return work
    drafts, q = draw_drafts(TorchBackend(), draft_logits, batch)
    return replace(work, drafts=drafts.int(), q=q)


@lru_cache(maxsize=8)
def _distinct_rows(flat: bool, rows: int, vocab: int, dtype: torch.dtype) -> Tensor:
    make_rows = _flat_rows if flat else _zipf_rows
    return make_rows(rows, vocab, torch.Generator().manual_seed(0)).to(dtype)


def _history(length: int, vocab: int, generator: torch.Generator) -> tuple[list[int], list[int]]:
    """Returns random tokens, half prompt and half output. They rarely repeat: the costly case."""
    prompt, output = torch.randint(vocab, (2, length // 2), generator=generator).tolist()
    return prompt, output


def _zipf_rows(rows: int, vocab: int, generator: torch.Generator) -> Tensor:
    """Returns rows of logits that follow Zipf's law.

    The median row's top token has a probability of 0.7; some rows are far flatter.
    """
    exponents = 1 + 1.3 * (0.6 * torch.randn(rows, 1, generator=generator)).exp()
    ranks = torch.stack([torch.randperm(vocab, generator=generator) for _ in range(rows)]) + 1
    return 20 - exponents * ranks.log()


def _flat_rows(rows: int, vocab: int, generator: torch.Generator) -> Tensor:
    return 0.1 * torch.randn(rows, vocab, generator=generator)
