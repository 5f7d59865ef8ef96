"""Builds the calls that compile and check a back end at start-up."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from ascend_spec.ops.interface import (
    MAX_MATCH,
    RING_SLACK,
    RING_UNIT,
    Backend,
    Batch,
    DraftDistributions,
    DraftRound,
    Edits,
    Hints,
    Histories,
    Method,
)
from ascend_spec.ops.noise import MAX_DRAFTS, MAX_VOCAB
from ascend_spec.policy.draft_mode import DraftMode
from ascend_spec.sampling.batch import SamplingBatch, upload
from ascend_spec.sampling.drafting import DraftCache
from ascend_spec.step.lookup import NO_TOKEN, empty_contexts, write_contexts

Call = Callable[[Backend], Tensor]
Capture = Callable[[Callable[[], Tensor]], Callable[[], Tensor]]  # From some work to its replay.

_DRAFTS = 2
_ROWS = _DRAFTS + 1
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
    drafts_in_graphs: bool = False
    grammar_masks: bool = True
    # An optional lookup has a stage of its own, so that its failure costs nothing else.
    lookup: Literal["required", "optional", "never"] = "required"
    token_dtype: torch.dtype = torch.int64


class Calls:
    """Holds fixed inputs on a device. Each call takes a back end, and returns its tokens."""

    def __init__(
        self,
        vocab: int,
        dtype: torch.dtype,
        device: torch.device,
        has_nan: bool = True,
        spec: WarmupSpec | None = None,
    ) -> None:
        self._spec, num_reqs = spec or WarmupSpec(), len(_REQUESTS["temperature"])
        generator = torch.Generator().manual_seed(0)
        with torch.device("cpu"):
            ranks = torch.rand(num_reqs, _ROWS, vocab, generator=generator).argsort(2) + 1
            # Each row's two largest logits tie, and the argmax must be the first.
            target = -2 * ranks.clamp(min=2).log()
            draft = target[:, :_DRAFTS] + torch.randn(num_reqs, _DRAFTS, vocab, generator=generator)
            if has_nan:
                target[-1, 1, -1] = torch.nan
            self._batch: Batch = SamplingBatch(
                seeds=torch.arange(num_reqs) * 3**33,
                positions=torch.arange(num_reqs),
                method=self._spec.method,
                **{name: torch.tensor(values) for name, values in _REQUESTS.items()},  # type: ignore[arg-type]
            ).to(device)
            bits = torch.randint(-(2**31), 2**31, (num_reqs, -(-vocab // 32)), generator=generator)
            self._bits, self._best = bits.int().to(device), draft.argmax(2).int().to(device)
            self._edits = _edits(target, self._bits)
        self._target = target.to(device, dtype).flatten(0, 1)
        self._draft = draft.to(device, self._spec.draft_dtype or dtype)

    def warmup(self) -> dict[str, Call]:
        """Returns calls that launch each kernel that the server can need, and no other."""
        calls: dict[str, Call] = {
            "mixed filters": self._run,
            "no filter": partial(self._run, top_k=None, top_p=None, min_p=None),
            "small top-k": self._small_top_k,
            "penalties": partial(self._run, edits=self._edits),
        }
        if self._spec.draft_mode is DraftMode.ADAPTIVE:
            calls["mixed rules"] = partial(self._run, coupled=self._batch.positions % 2)
            calls["no q"] = partial(self._run, has_q=False)
        return calls | self.lookup() if self._spec.lookup == "required" else calls

    def lookup(self) -> dict[str, Call]:
        return {"lookup": self._look_up}

    def check(self, capture: Capture = lambda work: work) -> dict[str, Call]:
        """Returns those and further calls, for all the paths that serving takes in the kernels."""
        calls = self.warmup() | self.jobs()
        calls["ragged rows"] = partial(self._run, row_counts=[1, 3, 2, 3, 2])
        calls["a batch that lasts"] = self._as_in_a_server
        if self._spec.draft_mode is not DraftMode.ARGMAX:
            in_graph = capture if self._spec.drafts_in_graphs else lambda work: work
            calls["a drafter's graph"] = partial(self._draft_twice, in_graph)
        return calls

    def jobs(self) -> dict[str, Call]:
        """Returns a call for each job that torch's operators may take over from the kernels."""
        ones = torch.ones_like(self._batch.temperature)
        deep: dict[str, Any] = {"temperature": 2 * ones, "top_p": 0.9 * ones, "min_p": None}
        return {
            "argmax": partial(self._run, temperature=0 * ones, hints=Hints(all_greedy=True)),
            "small top-k": partial(self._small_top_k, repeatable=False),
            "deep cut": partial(self._run, repeatable=False, **deep),
        }

    def _as_in_a_server(self, backend: Backend) -> Tensor:
        """Runs with all that a back end may keep from step to step."""
        hints = Hints(max_position=len(self._batch), unit_temperature=True)
        ones = torch.ones_like(self._batch.temperature)
        return self._run(
            backend, temperature=ones, hints=hints, memo={}, draft_round=DraftRound(_DRAFTS)
        )

    def _small_top_k(self, backend: Backend, repeatable: bool = True) -> Tensor:
        top_k, hints = torch.full_like(self._batch.seeds, 20), Hints(max_top_k=20)
        return self._run(backend, repeatable=repeatable, top_k=top_k, hints=hints)

    def _run(
        self,
        backend: Backend,
        edits: Edits | None = None,
        coupled: Tensor | None = None,
        row_counts: list[int] | None = None,
        repeatable: bool = True,
        has_q: bool = True,
        **changes: Any,
    ) -> Tensor:
        spec, batch = self._spec, self._batch.changed(**changes)
        logits, drafts, q, bounds = self._target, self._best, None, None
        if spec.draft_mode is not DraftMode.ARGMAX and has_q:
            drafts, q = draw_drafts(backend, self._draft, batch, coupled)
        if spec.grammar_masks and edits is not None:
            logits = logits.clone()
            backend.mask(logits, batch.positions * _ROWS, self._bits)
        if row_counts:
            parts = zip(logits.split(_ROWS), row_counts, strict=True)
            logits = torch.cat([rows[:count] for rows, count in parts])
            bounds = upload([0, *accumulate(row_counts)], logits.device)
        serving: Any = {"edits": edits, "coupled": coupled, "token_dtype": spec.token_dtype}
        serving["repeatable"] = repeatable
        return backend.verify(logits, bounds, drafts.int(), batch, q, **serving).token_ids

    def _look_up(self, backend: Backend) -> Tensor:
        """Runs three steps of a short context, a repetitive one, and one that wraps its ring."""
        device, draw = self._target.device, np.random.default_rng(0)
        contexts, slots = empty_contexts(4, 2 * RING_UNIT, device), upload([3, 0, 2], device)
        largest = MAX_VOCAB - 1  # A narrower float would take these tokens to be equal.
        texts = [largest - draw.integers(size, size=n) for size, n in ((9, 7), (2, 900), (4, 9000))]
        texts[1][::50] = NO_TOKEN
        write_contexts(contexts, dict(zip((3, 0, 2), texts, strict=True)))
        results, may_replace = [], upload([1, 0, 1], device, np.int32)
        for count in (RING_SLACK // 2, RING_SLACK // 2 - MAX_MATCH + 1, 1):
            tokens = largest - draw.integers(4, size=(3, count + 1 + _DRAFTS))
            tokens[:, count], tokens[:2, 1:count] = -1, -1
            token_ids, drafts = upload(tokens, device).split([count + 1, _DRAFTS], dim=1)
            step = token_ids.to(self._spec.token_dtype), drafts, 3
            flags = may_replace if count > 1 else None
            results.append(backend.look_up(contexts, slots, *step, flags)[0])
        shared = upload([1, 1, 1], device), step[0], drafts, 0, 0 * may_replace
        kept = backend.look_up(contexts, *shared)[0]
        return torch.cat([*results, kept], dim=1)

    def _draft_twice(self, capture: Capture, backend: Backend) -> Tensor:
        """Draws at a step that is a tensor, and again after the same inputs have changed."""
        logits, step = self._draft[:, 0].clone(), torch.zeros_like(self._batch.seeds[0])
        replay = capture(lambda: backend.sample_draft(logits, self._batch, step))
        first = replay().clone()
        logits.copy_(self._draft[:, 1])
        step.fill_(MAX_DRAFTS - 1)  # Its counters are past 2^24, so sums in fp32 would show.
        return torch.stack([first, replay()], dim=1)


def draw_drafts(
    backend: Backend, logits: Tensor, batch: Batch, coupled: Tensor | None = None
) -> tuple[Tensor, DraftDistributions]:
    """Returns [B, K] drafts from [B, K, V] logits, and their distributions."""
    cache = DraftCache(*logits.shape, logits.dtype, logits.device)  # type: ignore[call-arg]
    q = cache.distributions(torch.arange(len(logits), device=logits.device))
    steps = enumerate(logits.unbind(1))
    drafts = [backend.sample_draft(rows, batch, i, q, coupled=coupled) for i, rows in steps]
    return torch.stack(drafts, dim=1), q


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
