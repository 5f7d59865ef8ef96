"""Counts drafts by their request's kind and context length, and by what made them."""

import time
from collections import Counter
from collections.abc import Mapping

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request

from ascend_spec.hosts import traits
from ascend_spec.hosts.messages import DraftCount, SourceCount, report_in
from ascend_spec.policy.schedule import Shape
from ascend_spec.policy.traffic import DRAFTER, LOOKUP, UNVERIFIED, context_of, kind_of

_SECONDS_BETWEEN_REPORTS = 1


def cut_by_grammar(step: SchedulerOutput) -> Mapping[str, int]:
    """Returns how many of each request's drafts its grammar struck out before verification."""
    if traits.CUTS_DRAFTS_BY_GRAMMAR.holds():
        return step.num_invalid_spec_tokens or {}
    return {}


class TrafficTally:
    def __init__(self) -> None:
        self._counts = Counter[tuple[str, str, int]]()
        self._drafted, self._accepted = Counter[str](), Counter[str]()  # Tokens, by source.
        self._taken_at = 0.0

    def count(
        self,
        step: SchedulerOutput,
        output: ModelRunnerOutput,
        requests: Mapping[str, Request],
        shape: Shape,
    ) -> None:
        """Counts what vLLM counts as a draft: a step of a live request that had any scheduled."""
        scheduled = step.scheduled_spec_decode_tokens
        cut, report = cut_by_grammar(step), report_in(output)
        replaced = report.replaced if report else ()
        for name, tokens in zip(output.req_ids, output.sampled_token_ids or (), strict=False):
            request: Request | None = requests.get(name)
            if tokens and scheduled.get(name) and request and not request.is_finished():
                params = request.sampling_params
                kind = kind_of(params.temperature, params.seed, request.use_structured_output)
                accepted = UNVERIFIED if cut.get(name) == len(scheduled[name]) else len(tokens) - 1
                self._counts[kind, context_of(request.num_tokens), accepted] += 1
                drafted = len(scheduled[name]) - cut.get(name, 0)
                own = 0 if name in replaced else shape.passes if shape.lookups else drafted
                for totals, count in ((self._drafted, drafted), (self._accepted, len(tokens) - 1)):
                    totals[DRAFTER] += min(count, own)
                    totals[LOOKUP] += max(count - own, 0)

    def take(self, at_once: bool) -> tuple[list[DraftCount], list[SourceCount]]:
        """Returns the counts since the last time, if they are wanted `at_once` or are due."""
        now = time.monotonic()
        if not (self._counts and (at_once or now > self._taken_at + _SECONDS_BETWEEN_REPORTS)):
            return [], []
        by_source = [(name, count, self._accepted[name]) for name, count in self._drafted.items()]
        counts, self._counts, self._taken_at = self._counts, Counter(), now
        self._drafted, self._accepted = Counter(), Counter()
        return [(*key, count) for key, count in counts.items()], by_source
