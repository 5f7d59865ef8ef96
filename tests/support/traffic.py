"""Drives an engine step by step, in its own process, so that a test can say when things happen."""

from dataclasses import dataclass

import pytest

from tests.support.engine import sampling_params

MAX_STEPS = 600


@dataclass
class Reply:
    tokens: list  # With `num_prompt_tokens`, they give the usage.
    num_prompt_tokens: int
    text: str
    finish_reason: str
    stop_reason: object
    logprobs: "Close"


@dataclass
class Close:
    """Logprobs differ in their last digits with the shape of the batch."""

    values: dict

    def __eq__(self, other):
        return self.values == pytest.approx(other.values, abs=2e-3)


def run(llm, requests, arrivals=None, resets=(), aborts=None):
    """Each request is (prompt, fields), and gets a `Reply`, a refusal's text, or None if aborted.

    `arrivals` and `resets` hold step numbers, and `aborts` maps one to a request's index.
    """
    from vllm import exceptions

    engine, replies = llm.llm_engine, [None] * len(requests)
    arrivals, aborts = arrivals or [0] * len(requests), aborts or {}
    answered_with_400 = (ValueError, getattr(exceptions, "VLLMClientError", ValueError))
    for step in range(MAX_STEPS):
        for index in (index for index, at in enumerate(arrivals) if at == step):
            prompt, fields = requests[index]
            try:
                engine.add_request(str(index), prompt, sampling_params(**fields))
            except answered_with_400 as refusal:
                replies[index] = str(refusal)
                engine.abort_request([str(index)])  # As a server does, if the engine refused it.
        if step in resets:
            assert llm.reset_prefix_cache(reset_running_requests=True)
        if step in aborts:
            engine.abort_request([str(aborts[step])])
        if step >= max(arrivals) and not engine.has_unfinished_requests():
            return replies
        for result in engine.step():
            if result.finished:
                replies[int(result.request_id)] = _reply(result)
    raise AssertionError("a request never ends")


def _reply(result):
    output = result.outputs[0]
    logprobs = {
        (place, token): entry.logprob
        for place, top in enumerate(output.logprobs or ())
        for token, entry in top.items()
    }
    return Reply(
        list(output.token_ids),
        len(result.prompt_token_ids or ()),
        output.text,
        output.finish_reason,
        output.stop_reason,
        Close(logprobs),
    )
