"""Builds the warm-up calls, which launch each kernel that a server can need and no other."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ascend_spec.batch import SamplingBatch
from ascend_spec.draft_mode import DraftMode
from ascend_spec.ops.interface import (
    Backend,
    Batch,
    DraftDistributions,
    Edits,
    Hints,
    Histories,
    Method,
)

_DRAFTS = 2
# A request for each path: greedy, unfiltered, a small top-k, a large top-k, and one for NaN.
_REQUESTS: dict[str, list[float]] = {
    "temperature": [0.0, 1.0, 0.7, 1.0, 1.0],
    "top_k": [0, 0, 20, 300, 0],
    "top_p": [1.0, 1.0, 0.9, 1.0, 0.9],
    "min_p": [0.0, 0.0, 0.01, 0.0, 0.0],
}


@dataclass(frozen=True, kw_only=True)
class WarmupSpec:
    """Says what a server's config can ask of its back end, and so what must be compiled."""

    method: Method = "block"  # Unless it is `coupled`, drafts have a q.
    # Under ADAPTIVE, a step may also have no q, and requests under `coupled`.
    draft_mode: DraftMode = DraftMode.SAMPLED
    draft_dtype: torch.dtype | None = None  # None means that of the target's logits.
    grammar_masks: bool = True
    token_dtype: torch.dtype = torch.int64


def warmup_calls(
    vocab: int,
    dtype: torch.dtype,
    device: torch.device,
    has_nan: bool = True,
    spec: WarmupSpec | None = None,
) -> Iterator[Callable[[Backend], Tensor]]:
    """Yields calls that each take a back end and return its tokens for fixed inputs."""
    spec, num_reqs = spec or WarmupSpec(), len(_REQUESTS["temperature"])
    generator = torch.Generator().manual_seed(0)
    with torch.device("cpu"):
        ranks = torch.rand(num_reqs, _DRAFTS + 1, vocab, generator=generator).argsort(2) + 1
        target = -2 * ranks.log()
        draft = target[:, :_DRAFTS] + torch.randn(num_reqs, _DRAFTS, vocab, generator=generator)
        if has_nan:
            target[-1, 1, -1] = torch.nan
        batch: Batch = SamplingBatch(
            seeds=torch.arange(num_reqs) * 3**33,
            positions=torch.arange(num_reqs),
            method=spec.method,
            **{name: torch.tensor(values) for name, values in _REQUESTS.items()},  # type: ignore[arg-type]
        ).to(device)
        bits = torch.randint(-(2**31), 2**31, (num_reqs, -(-vocab // 32)), generator=generator)
        bits, best = bits.int().to(device), draft.argmax(2).int().to(device)
        edits = _edits(target, bits)
    target = target.to(device, dtype).flatten(0, 1)
    draft = draft.to(device, spec.draft_dtype or dtype)

    def run(
        backend: Backend, edits: Edits | None = None, coupled: Tensor | None = None, **changes: Any
    ) -> Tensor:
        changed, logits, drafts, q = replace(batch, **changes), target, best, None
        if spec.draft_mode is not DraftMode.ARGMAX and coupled is None:
            steps = [backend.sample_draft(draft[:, i], changed, i) for i in range(_DRAFTS)]
            drafts, summaries = (torch.stack(part, dim=1) for part in zip(*steps, strict=True))
            q = DraftDistributions(draft, summaries, batch.positions)
        if spec.grammar_masks and edits is not None:
            logits = target.clone()
            backend.mask(logits, batch.positions * (_DRAFTS + 1), bits)
        serving: Any = {"edits": edits, "coupled": coupled, "token_dtype": spec.token_dtype}
        return backend.verify(logits, None, drafts.int(), changed, q, **serving).token_ids

    yield run
    yield partial(run, top_k=None, top_p=None, min_p=None)
    yield partial(run, top_k=torch.full_like(batch.seeds, 20), hints=Hints(max_top_k=20))
    yield partial(run, edits=edits)
    if spec.draft_mode is DraftMode.ADAPTIVE:
        yield partial(run, coupled=batch.positions % 2)


def _edits(target: Tensor, prompts: Tensor) -> Edits:
    """Returns edits on the device of `prompts`: request 1 has a copy, and request 3 penalties."""
    device, rows = prompts.device, torch.arange(target.shape[:2].numel()).view(len(target), -1)
    table = torch.full((len(target), 5), -1.0)
    table[1, 0], table[3, 1:] = 0, torch.tensor([0, 1.3, 0.4, 0.2])
    counts = (target[3, :1] > -5).int()
    return Edits(
        table=table.to(device),
        copied_rows=rows[1].to(device),
        penalised=torch.tensor([3]).to(device),
        penalised_rows=rows[3:4].to(device),
        copies=target[1].flip(1).to(device),
        histories=Histories(counts.to(device), prompts),
    )
