"""Turns vLLM's sampling parameters into the step's requests."""

from typing import Any

from vllm.sampling_params import SamplingParams

from ascend_spec.hosts.messages import seed_of
from ascend_spec.step.requests import Request


def describe(request_id: str, params: SamplingParams, **history: Any) -> Request:
    return Request(
        id=request_id,
        seed=seed_of(params),
        seeded=params.seed is not None,
        temperature=params.temperature,
        top_k=params.top_k,
        top_p=params.top_p,
        min_p=params.min_p,
        has_grammar=params.structured_outputs is not None,
        repetition_penalty=params.repetition_penalty,
        frequency_penalty=params.frequency_penalty,
        presence_penalty=params.presence_penalty,
        logit_bias=params.logit_bias or {},
        allowed_token_ids=params.allowed_token_ids or None,
        bad_words=params.bad_words_token_ids or (),
        min_tokens=params.min_tokens,
        stop_token_ids=params.all_stop_token_ids,
        **history,
    )
