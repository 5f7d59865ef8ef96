"""The benchmark's cases, and the seeded inputs that they run on."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ascend_spec.batch import SamplingBatch
from ascend_spec.ops.interface import Batch, DraftDistributions, Method
from ascend_spec.ops.torch_backend import TorchBackend

_DISTINCT_ROWS = 256
_PENALTIES = {"repetition_penalty": 1.1, "frequency_penalty": 0.1, "presence_penalty": 0.1}


@dataclass(frozen=True)
class Case:
    params: dict[str, float] = field(default_factory=dict)
    seeded: bool = False
    method: Method = "standard"
    sampled_drafts: bool = False
    flat_rows: bool = False
    mixed_k: bool = False
    history: tuple[int, int] | None = None  # With penalties: the first request's, and the others'.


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
    "mixed-k": Case(mixed_k=True),
    "long-histories": Case(history=(32_768, 32_768)),
    "one-long-history": Case(history=(32_768, 128)),
}


@dataclass(frozen=True, eq=False)
class Workload:
    logits: Tensor  # [B * (K + 1), V]
    drafts: Tensor  # [B, K]
    params: list[dict[str, Any]]  # Each request's, in vLLM's spelling.
    batch: Batch
    q: DraftDistributions | None
    histories: list[tuple[list[int], list[int]]] | None = None  # Each prompt and output.


def make_workload(
    case: Case, size: int, num_drafts: int, vocab: int, dtype: torch.dtype, device: torch.device
) -> Workload:
    generator = torch.Generator().manual_seed(0)
    rows = size * (num_drafts + 1)
    make_rows = _flat_rows if case.flat_rows else _zipf_rows
    distinct = make_rows(min(rows, _DISTINCT_ROWS), vocab, generator).to(device, dtype)
    logits = distinct[torch.arange(rows, device=device) % len(distinct)]

    params: list[dict[str, Any]] = [{"temperature": 1.0, **case.params} for _ in range(size)]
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
    if case.seeded:
        params = [{**request, "seed": seed} for seed, request in enumerate(params)]

    noise = torch.randn(num_drafts, vocab, generator=generator).to(device, dtype)
    draft_logits = logits.view(size, -1, vocab)[:, :num_drafts] + noise
    if case.history:
        first, other = (_history(length, vocab, generator) for length in case.history)
        params, histories = [request | _PENALTIES for request in params], [first] + [other] * size
        return Workload(logits, draft_logits.argmax(2).int(), params, batch, None, histories[:size])
    if not case.sampled_drafts:
        return Workload(logits, draft_logits.argmax(2).int(), params, batch, None)
    steps = [
        TorchBackend().sample_draft(rows, batch, step)
        for step, rows in enumerate(draft_logits.unbind(1))
    ]
    drafts, summaries = (torch.stack(part, dim=1) for part in zip(*steps, strict=True))
    q = DraftDistributions(draft_logits, summaries, batch.seeds)
    return Workload(logits, drafts.int(), params, batch, q)


def _history(length: int, vocab: int, generator: torch.Generator) -> tuple[list[int], list[int]]:
    """Half prompt and half output. Random tokens rarely repeat, which is the costly case."""
    prompt, output = torch.randint(vocab, (2, length // 2), generator=generator).tolist()
    return prompt, output


def _zipf_rows(rows: int, vocab: int, generator: torch.Generator) -> Tensor:
    """The median row's top token has a probability of 0.7; some rows are far flatter."""
    exponents = 1 + 1.3 * (0.6 * torch.randn(rows, 1, generator=generator)).exp()
    ranks = torch.stack([torch.randperm(vocab, generator=generator) for _ in range(rows)]) + 1
    return 20 - exponents * ranks.log()


def _flat_rows(rows: int, vocab: int, generator: torch.Generator) -> Tensor:
    return 0.1 * torch.randn(rows, vocab, generator=generator)
