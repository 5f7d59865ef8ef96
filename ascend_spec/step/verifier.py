"""Turns the target's logits into each request's tokens, and prepares the next drafts."""

import numpy as np
import torch
from torch import Tensor

from ascend_spec.ops.interface import Backend, Method
from ascend_spec.ops.torch_backend.edits import edited_logits
from ascend_spec.sampling.batch import upload
from ascend_spec.sampling.verification import verify_rows
from ascend_spec.step.drafts import DraftSampler
from ascend_spec.step.edits import Editor
from ascend_spec.step.inputs import StepInputs, StepResult
from ascend_spec.step.logit_masks import temper_and_filter
from ascend_spec.step.profiling import traced
from ascend_spec.step.requests import RequestBatch


class Verifier:
    """Verifies a step's drafts and samples the next token. A step may have no drafts.

    1. Masks the rows of requests with a grammar, in place.
    2. Collects the edits: penalties, bias, banned tokens and thinking budgets.
    3. Looks up q, for the drafts that were sampled.
    4. Has the back end filter the edited rows, accept drafts, and draw a recovered or bonus token.
    5. Returns the logits for logprobs, raw or processed.
    6. Prepares the draft sampler for the next drafts.

    Steps without drafts take the same path, so that a seeded request's tokens do not depend on
    whether its neighbours have drafts.
    """

    def __init__(
        self,
        backend: Backend,
        draft_sampler: DraftSampler | None = None,
        token_dtype: torch.dtype = torch.int64,
        mixes_rules: bool = False,  # Those who can have no q use `coupled`, whatever the rule.
        all_repeat: bool = False,  # Unseeded texts must repeat too, as an offline engine's do.
    ) -> None:
        self._all_repeat = all_repeat
        self.backend, self.draft_sampler, self._token_dtype = backend, draft_sampler, token_dtype
        self._editor, self._mixes_rules = Editor(), mixes_rules
        self._rule: dict[str, Method] = {}

    def sample_drafts_with(self, draft_sampler: DraftSampler) -> None:
        self.draft_sampler = draft_sampler

    def use_rule(self, rule: Method) -> None:
        """Verifies with this rule from now on, whatever a batch asks for. Used by `tune`.

        A drafter that is captured in a graph cannot change to `coupled`.
        """
        self._rule = {"method": rule}
        if self.draft_sampler is not None:
            self.draft_sampler.use_rule(rule)

    def run(self, inputs: StepInputs) -> StepResult:
        """Verifies the step, then prepares the next drafts."""
        result = self.verify(inputs)
        self.prepare_drafts(inputs.requests, inputs.positions, result.num_accepted)
        return result

    @traced("verify")
    def verify(self, inputs: StepInputs) -> StepResult:
        """Verifies the step without preparing the next drafts.

        A rank that verifies only some of the requests that it drafts for calls the two apart.
        """
        requests, layout, raw = inputs.requests, inputs.layout, inputs.logits
        if raw.shape[0] != layout.num_rows:
            raw = raw[: layout.num_rows]
        if (grammar := inputs.grammar) is not None:
            allowed = upload(grammar.allowed, raw.device, np.int32)
            self.backend.mask(raw, upload(grammar.rows, raw.device), allowed)
        if inputs.nan_rows is not None:
            raw[:, 0].masked_fill_(inputs.nan_rows[: layout.num_rows], torch.nan)
        edits = (inputs.editor or self._editor)(inputs, raw)

        q = inputs.q if self.draft_sampler is None else self.draft_sampler.distributions(requests)
        bounds = None if layout.uniform else layout.bounds
        batch = requests.at(inputs.positions, **self._rule)
        # The engine hangs on a request with no token; the scheduler withholds this filler.
        serving: dict[str, object] = {"edits": edits, "filler": 0, "token_dtype": self._token_dtype}
        is_processed = inputs.logprobs_mode in ("processed_logits", "processed_logprobs")
        # Processed logprobs find the thresholds again, and must find the same.
        serving["repeatable"] = self._all_repeat or requests.has_seeded_draws or is_processed
        if self._mixes_rules:
            coupled_request_ids = (
                self.draft_sampler.coupled_request_ids if self.draft_sampler else frozenset()
            )
            if isinstance(coupled := requests.coupled(coupled_request_ids), Tensor):
                serving["coupled"] = coupled
            elif coupled:
                batch = requests.at(inputs.positions, method="coupled")
        result = verify_rows(raw, bounds, inputs.drafts, batch, q, self.backend, **serving)
        for index, token_id in inputs.given_tokens.items():
            result.token_ids[index, 0].fill_(token_id)
            result.fault[index].zero_()

        reported = None if inputs.logprobs_mode is None else raw
        if is_processed:
            edited = raw if edits is None else edited_logits(raw, inputs.drafts, edits)
            reported = edited if batch.hints.all_greedy else self._filtered(edited, inputs)
        return StepResult(result.token_ids, result.num_accepted, result.fault, reported)

    def prepare_drafts(self, requests: RequestBatch, positions: Tensor, accepted: Tensor) -> None:
        """Prepares the draft sampler after a step whose first new tokens stood at `positions`."""
        if self.draft_sampler is not None:
            self.draft_sampler.prepare(requests, positions, accepted)

    def _filtered(self, logits: Tensor, inputs: StepInputs) -> Tensor:
        owners = np.repeat(np.arange(inputs.layout.num_reqs), inputs.layout.counts)
        by_row = inputs.requests.repeated(upload(owners, logits.device))
        thresholds = self.backend.summarise(logits[:, None], by_row)[..., 1]
        return temper_and_filter(logits[:, None], by_row.temperature, thresholds)[:, 0]
