"""Names the series and labels that engines export and the tools read."""

import bisect

METRIC = "ascend_spec:drafts"
# Counters of draft tokens, and of those accepted, by what made them.
DRAFTED_METRIC, ACCEPTED_METRIC = "ascend_spec:draft_tokens", "ascend_spec:accepted_tokens"
# The labels of a gauge that says how an engine was started.
SETUP_METRIC, SETUP = "ascend_spec:setup", ("build", "host", "method", "passes", "schedule")
# Counters by shape, of the steps that "auto" has timed.
TIMED_METRICS = tuple(f"ascend_spec:timed_{n}" for n in ("steps", "requests", "tokens", "seconds"))
DRAFTER, LOOKUP = "drafter", "lookup"
KINDS = ("greedy", "sampled", "seeded", "grammar")
CONTEXTS = ("0-1k", "1k-4k", "4k-16k", "16k-64k", "64k+")
_CONTEXT_BOUNDS = (1024, 4096, 16384, 65536)
UNVERIFIED = -1  # In the place of a number accepted, if a grammar cut the whole draft.


def kind_of(temperature: float, seed: int | None, has_grammar: bool) -> str:
    if has_grammar:
        return "grammar"
    return "greedy" if temperature == 0 else "sampled" if seed is None else "seeded"


def context_of(num_tokens: int) -> str:
    return CONTEXTS[bisect.bisect(_CONTEXT_BOUNDS, num_tokens)]
