"""Draws the drafter's tokens, and keeps their distributions for the verifier."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ascend_spec.ops.interface import (
    GREEDY_BELOW,
    Backend,
    Batch,
    DraftDistributions,
    DraftRound,
    Hints,
    Method,
)
from ascend_spec.policy.draft_mode import DraftMode
from ascend_spec.sampling.batch import upload
from ascend_spec.sampling.drafting import DraftCache
from ascend_spec.step.draft_vocab import largest_at, widened
from ascend_spec.step.profiling import traced
from ascend_spec.step.requests import Request, RequestBatch

# What a row holds when it belongs to no request: a greedy draft, with every filter off.
_IDLE = {"temperature": 0.0, "top_p": 1.0, "min_p": 0.0, "top_k": 0, "seeds": 0, "positions": 0}
_FILTERS = ("top_p", "min_p", "top_k")
_MOST_CACHE_BYTES = 128 << 20  # For drafts that nobody has asked to be sampled.


def slots_within(free_bytes: int, shape: tuple[int, int, int], dtype: torch.dtype) -> int:
    """Returns how many requests an ADAPTIVE sampler's cache may hold, beside the KV cache."""
    max_num_reqs, num_passes, vocab = shape
    row = vocab * dtype.itemsize
    # Most of what is free is for activations, and a draw has temporaries of its own.
    room = min(free_bytes // 4 - 4 * max_num_reqs * row, _MOST_CACHE_BYTES)
    # The cache has one slot more, for padding.
    return max(min(room // (num_passes * row) - 1, max_num_reqs), 0)


def draft_mode_of(
    request: Request, server_mode: DraftMode, rule: Method, has_slot: bool = True
) -> DraftMode:
    """Decides one request's kind of draft: ARGMAX, SAMPLED or COUPLED.

    `server_mode` is ARGMAX also while an ADAPTIVE server's policy wants argmax drafts. `has_slot`
    says whether the draft cache has room for the request's q.
    """
    if server_mode is DraftMode.ARGMAX or not request.draws:
        return DraftMode.ARGMAX
    if rule == "coupled":
        return DraftMode.COUPLED
    if server_mode is DraftMode.ADAPTIVE:
        keeps_q = has_slot and not request.is_always_coupled
        return DraftMode.SAMPLED if keeps_q else DraftMode.COUPLED
    # Under `probabilistic` a seed's text depends on its kind of draft, so rules do not mix.
    return DraftMode.SAMPLED if has_slot and not request.has_grammar else DraftMode.ARGMAX


@dataclass(frozen=True)
class _DrawPlan:
    """Says how all rows of a batch are drawn."""

    parameters: tuple[str, ...]  # The buffers that are read.
    method: Method
    hints: Hints
    skips_by_request: bool  # Only some requests may skip a costly filter.
    mixes_rules: bool
    # The batch for each number of rows, with what the back end has derived from it.
    batches: dict[int, Batch] = field(default_factory=dict)


class DraftSampler:
    """Draws each request's drafts, of the kind that `draft_mode_of` gives it.

    Its inputs live in fixed buffers, because a captured drafter replays on fixed addresses.
    """

    def __init__(
        self,
        backend: Backend,
        method: Method,
        shape: tuple[int, int, int],  # The most requests, the most passes, the vocabulary.
        dtype: torch.dtype,
        device: torch.device,
        mode: DraftMode = DraftMode.SAMPLED,  # Or ADAPTIVE.
        slots: int | None = None,  # In the cache. An ADAPTIVE one may have fewer than requests.
    ) -> None:
        self._backend, self._method, self._dtype, self._device = backend, method, dtype, device
        self._capacity, self._num_passes, self.vocab = shape
        self._mode, self.is_wanted = mode, True
        self._requests: RequestBatch | None = None
        self._buffers = {
            name: torch.zeros(
                self._capacity,
                dtype=torch.float32 if isinstance(idle, float) else torch.int64,
                device=device,
            )
            for name, idle in _IDLE.items()
        }
        self._slots = torch.empty_like(self._buffers["seeds"])
        self._may_skip_filter = torch.empty_like(self._slots)
        self._coupled = torch.zeros_like(self._slots)
        # The requests that once found the cache full. They stay under `coupled`, because their
        # drafts have shown noise of later positions, and no choice of rule may depend on that.
        self.coupled_request_ids: frozenset[str] = frozenset()
        # `coupled` compares tokens alone, so it needs no q.
        held = slots or self._capacity, self._num_passes, self.vocab
        self.cache = None if method == "coupled" else DraftCache(*held, dtype, device)
        self._allocated = self.cache
        self._graph_plan = self._plan_for(None)
        self.idle()

    @property
    def shapes_a_seeded_text(self) -> bool:
        """Returns whether the next drafts must repeat for a request's seed to repeat."""
        has_seeds = self._requests is not None and self._requests.has_seeded_draws
        return has_seeds and self.cache is not None and self._mode is DraftMode.SAMPLED

    @property
    def draws(self) -> bool:
        """Returns whether some request's next drafts are drawn."""
        return bool(self._draws)

    def want(self, sampled: bool) -> None:
        """Follows the policy's choice from the next drafts on, if the mode is ADAPTIVE."""
        if self._mode is DraftMode.ADAPTIVE and sampled != self.is_wanted:
            self.is_wanted, self._requests = sampled, None

    def use_rule(self, method: Method) -> None:
        if method != self._method:
            self._method, self._requests = method, None
            self.cache = None if method == "coupled" else self._allocated
            self._graph_plan = self._plan_for(None)
            self._plan = self._plan_for(self._batch)
            self._rounds.clear()

    def is_argmax(self, captured: bool) -> bool:
        """Returns whether all of the next drafts are argmax. A graph must serve any batch."""
        return not (captured or self._batch is None or self._draws)

    def idle(self) -> None:
        """Prepares for a dummy run, which must leave every request's slot alone."""
        self._requests = None
        self._batch: Batch | None = None
        self._draws: set[DraftMode] = set()  # The next drafts' kinds, other than ARGMAX.
        self._plan = self._plan_for(None)
        self._rounds: dict[int, DraftRound] = {}
        self._num_drawing = 0  # The rows before the first that is greedy, as padding is.
        for name, idle in _IDLE.items():
            self._buffers[name].fill_(idle)
        if self.cache is not None:
            self._slots.fill_(self.cache.spare_slot)
            self._may_skip_filter.fill_(1)

    @traced("prepare drafts")
    def prepare(
        self, requests: RequestBatch, positions: Tensor, accepted: Tensor | None = None
    ) -> None:
        """Prepares to draft for a step whose first token will stand at `positions`.

        With `accepted`, those are of the step before, which has kept so many drafts.
        """
        num_reqs = len(positions)
        self._rounds.clear()
        if requests is not self._requests:
            self.idle()
            self._requests, self._batch = requests, requests.at(positions)
            for name, buffer in self._buffers.items():
                if (values := getattr(self._batch, name)) is not None:
                    buffer[:num_reqs] = values
            modes = self._assign_modes(requests)
            self._draws = set(modes) - {DraftMode.ARGMAX}
            self._plan = self._plan_for(self._batch)
            by_argmax = [mode is DraftMode.ARGMAX for mode in modes]
            self._num_drawing = [*by_argmax, True].index(True)
            self._buffers["temperature"][:num_reqs].masked_fill_(
                upload(by_argmax, self._device, np.bool_), 0
            )
            if self._mode is DraftMode.ADAPTIVE:
                by_coupling = [mode is DraftMode.COUPLED for mode in modes]
                self._coupled[:num_reqs] = upload(by_coupling, self._device)
        if self._draws or self._has_q:
            following = self._buffers["positions"][:num_reqs]
            if accepted is None:
                following.copy_(positions)
            else:
                torch.add(positions, accepted, out=following).add_(1)
            if self.cache is not None and self._has_q:
                self.cache.forget(self._slots[:num_reqs])

    @property
    def _has_q(self) -> bool:
        return DraftMode.SAMPLED in self._draws or self._mode is DraftMode.SAMPLED

    def _assign_modes(self, batch: RequestBatch) -> list[DraftMode]:
        """Returns each request's kind of draft, and gives those that need one a slot for q."""
        server_mode = self._mode if self.is_wanted else DraftMode.ARGMAX
        mode_of = partial(draft_mode_of, server_mode=server_mode, rule=self._method)
        if (cache := self.cache) is None:
            return [mode_of(request) for request in batch.requests]
        if self._mode is DraftMode.ADAPTIVE:
            wanting = [
                request.id
                for request in batch.requests
                if mode_of(request, has_slot=request.id not in self.coupled_request_ids)
                is DraftMode.SAMPLED
            ]
            if refused := cache.admit(wanting, set(batch.ids).difference(wanting)):
                self.coupled_request_ids = self.coupled_request_ids.union(refused)
            slots = cache.find(batch.ids)
        else:
            slots = cache.assign(batch.ids)
            self._may_skip_filter[: len(slots)] = 1 - batch.seeded
        self._slots[: len(slots)] = upload(slots, self._device)
        pairs = zip(batch.requests, slots, strict=True)
        return [mode_of(request, has_slot=slot != cache.spare_slot) for request, slot in pairs]

    def _plan_for(self, batch: Batch | None) -> _DrawPlan:
        """Returns the cheapest plan for this batch, or with None one that serves any batch."""
        is_adaptive = self._mode is DraftMode.ADAPTIVE
        unused: Collection[str] = ()
        if batch is not None:
            unused = [name for name in _FILTERS if getattr(batch, name) is None]
        kinds = self._draws if batch is not None else {DraftMode.SAMPLED, DraftMode.COUPLED}
        # Any q is exact, so a draft may skip a costly filter unless a seed's text depends on it.
        may_have_seeds = batch is None or self.shapes_a_seeded_text
        by_request = may_have_seeds and self.cache is not None and not is_adaptive
        hints = Hints() if batch is None else batch.hints
        return _DrawPlan(
            parameters=tuple(name for name in self._buffers if name not in unused),
            method="coupled" if kinds == {DraftMode.COUPLED} else self._method,
            hints=replace(hints, may_skip_filter=True),
            skips_by_request=by_request,
            mixes_rules=is_adaptive and len(kinds) > 1,
        )

    @traced("sample drafts")
    def sample(
        self, logits: Tensor, step: int | Tensor, captured: bool, rows_per_req: int = 1
    ) -> Tensor:
        """Draws a token from each row of [rows, V]. Rows are in batch order, with any padding last.

        A request's rows are for its drafts from `step` on.
        """
        num_reqs, draft_vocab = min(len(logits) // rows_per_req, self._capacity), logits.shape[1]
        drawn_from = logits[: num_reqs * rows_per_req].to(self._dtype)
        if draft_vocab != self.vocab:
            drawn_from = pad(drawn_from, (0, self.vocab - draft_vocab), value=-torch.inf)
        if rows_per_req > 1:
            step = step + torch.arange(rows_per_req, device=self._device).repeat(num_reqs)

        def by_row(buffer: Tensor) -> Tensor:
            return (
                buffer[:num_reqs, None].expand(-1, rows_per_req).flatten()
                if rows_per_req > 1
                else buffer[:num_reqs]
            )

        plan = self._graph_plan if captured else self._plan
        # A graph must derive all from the buffers anew, and so must rows that are copies of them.
        is_lasting = not captured and rows_per_req == 1
        batch = plan.batches.get(num_reqs) if is_lasting else None
        if batch is None:
            hints = replace(plan.hints, none_greedy=not captured and num_reqs <= self._num_drawing)
            if plan.skips_by_request:
                hints = replace(hints, may_skip_filter=by_row(self._may_skip_filter))
            parameters = {name: by_row(self._buffers[name]) for name in plan.parameters}
            # The requests' batch has checked these parameters.
            batch = Batch(**parameters, method=plan.method, hints=hints).changed(memo={})
        if is_lasting:
            plan.batches[num_reqs] = batch
            its_round = self._rounds.setdefault(num_reqs, DraftRound(self._num_passes))
            batch = batch.changed(draft_round=its_round)
        coupled = by_row(self._coupled) if plan.mixes_rules else None
        q = None
        if self.cache is not None and batch.method != "coupled" and not batch.hints.all_greedy:
            q = self.cache.distributions(by_row(self._slots))
        # A failed draw becomes token 0; its q has sum_exp 0, so it is verified as a fixed draft.
        tokens = self._backend.sample_draft(drawn_from, batch, step, q, coupled=coupled, filler=0)
        padding = len(logits) - len(tokens)
        return torch.cat([tokens, tokens.new_zeros(padding)]) if padding else tokens

    def logits_with_draw_on_top(
        self,
        logits: Tensor,
        step: int,
        captured: bool,
        rows_per_req: int = 1,
        offsets: Tensor | None = None,  # If `logits` are of a reduced vocabulary.
    ) -> Tensor:
        """Returns a tensor like `logits` that is largest at the draw, for a host's own argmax."""
        if self.is_argmax(captured):
            return logits
        tokens = self.sample(widened(logits, offsets, self.vocab), step, captured, rows_per_req)
        return largest_at(tokens, offsets, logits)

    def drop_drafts(self, num_reqs: int, first: int, replaced: Tensor | None) -> None:
        """Forgets the q of drafts that lookup has taken the place of, as theirs is one-hot.

        Those are all from `first` on, and all of the requests that `replaced` [B] flags.
        """
        if self.cache is not None and self._has_q:
            self.cache.forget_from(self._slots[:num_reqs], first, replaced)

    def distributions(self, requests: RequestBatch) -> DraftDistributions | None:
        if self.cache is None:
            return None
        if requests is self._requests:
            slots = self._slots[: len(requests.ids)]
            return self.cache.distributions(slots) if self._has_q else None
        return self.cache.distributions(upload(self.cache.find(requests.ids), self._device))

    def release(self, request_ids: Collection[str]) -> None:
        if not self.coupled_request_ids.isdisjoint(request_ids):
            self.coupled_request_ids = self.coupled_request_ids.difference(request_ids)
        if self.cache is not None:
            self.cache.release(request_ids)


def distributions_from(probabilities: Tensor, temperature: Tensor) -> DraftDistributions:
    """Returns the q of drafts that were drawn elsewhere, from its [B, K, V] probabilities."""
    # The verifier divides by the temperature, and reads a sum_exp of 0 as a draft not sampled.
    temperature, probabilities = temperature[:, None, None], probabilities.float()
    sum_exp = probabilities.sum(2, keepdim=True).masked_fill_(temperature < GREEDY_BELOW, 0)
    summaries = torch.cat(
        [torch.zeros_like(sum_exp), torch.full_like(sum_exp, -torch.inf), sum_exp], 2
    )
    slots = torch.arange(len(probabilities), device=probabilities.device)
    return DraftDistributions(probabilities.log() * temperature, summaries, slots)
