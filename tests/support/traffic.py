"""Drives an engine step by step, in its own process, so that a test can say when things happen."""

from dataclasses import dataclass

import pytest

from tests.support.engine import sampling_params
from tests.support.rollouts import NAPS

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


def run(llm, requests, arrivals=None, resets=(), aborts=None, naps=None):
    """Each request is (prompt, fields), and gets a `Reply`, a refusal's text, or None if aborted.

    `arrivals` and `resets` hold step numbers, and `aborts` maps one to a request's index.
    `naps` maps one to a form of sleep, from which the engine wakes at once.
    """
    from vllm import exceptions
    from vllm.lora.request import LoRARequest

    engine, replies = llm.llm_engine, [None] * len(requests)
    arrivals, aborts = arrivals or [0] * len(requests), aborts or {}
    answered_with_400 = (ValueError, getattr(exceptions, "VLLMClientError", ValueError))

    def take_a_step():
        for result in engine.step():
            if result.finished:
                replies[int(result.request_id)] = _reply(result)

    for step in range(MAX_STEPS):
        for index in (index for index, at in enumerate(arrivals) if at == step):
            prompt, fields = requests[index]
            adapter = (fields := dict(fields)).pop("lora", None)  # Its number and its path.
            adapter = adapter and LoRARequest(str(adapter[0]), *adapter)
            try:
                params = sampling_params(**fields)
                engine.add_request(str(index), prompt, params, lora_request=adapter)
            except answered_with_400 as refusal:
                replies[index] = str(refusal)
                engine.abort_request([str(index)])  # As a server does, if the engine refused it.
        if step in resets:
            assert llm.reset_prefix_cache(reset_running_requests=True)
        if step in (naps or {}):
            llm.sleep(level=0, mode="keep")
            take_a_step(), take_a_step()  # A server's pause waits for the steps under way.
            NAPS[naps[step]](llm)
        if step in aborts:
            engine.abort_request([str(aborts[step])])
        if step >= max(arrivals) and not engine.has_unfinished_requests():
            return replies
        take_a_step()
    raise AssertionError("a request never ends")


def stream_in(llm, sessions, gaps=()):
    """Each session is (pieces of input, fields), and gets its tokens for each piece, or an error.

    A session's next piece comes as many steps after its reply as `gaps` says. By default all are
    there at the start. This speaks to the engine core as `AsyncLLM` does.
    """
    engine, core = llm.llm_engine, llm.llm_engine.engine_core
    # As in a server, no id comes twice. A step of the last call may still be under way.
    call = next(llm.request_counter)

    def send(index, piece):
        request = engine.input_processor.process_inputs(
            f"{call}-{index}",
            {"prompt_token_ids": list(sessions[index][0][piece].encode())},
            sampling_params(**sessions[index][1]),
            supported_tasks=("generate",),
            resumable=True,
        )
        request.external_req_id = request.request_id
        core.add_request(request)

    replies, due = [[[]] for _ in sessions], {}
    for index, (pieces, _) in enumerate(sessions):
        for piece in range(1 if gaps else len(pieces)):
            send(index, piece)
    open_sessions = set(range(len(sessions)))
    for step in range(MAX_STEPS):
        for index in [index for index, at in due.items() if at <= step]:
            del due[index]
            send(index, len(replies[index]) - 1)
        for output in core.get_output().outputs:
            index = int(output.request_id.rpartition("-")[2])
            replies[index][-1] += output.new_token_ids
            if output.finish_reason is None:
                continue
            if str(output.finish_reason) == "error":
                replies[index] = output.stop_reason or "error"
            elif len(replies[index]) < len(sessions[index][0]):
                replies[index].append([])
                due |= {index: step + 1 + gaps[index]} if gaps else {}
                continue
            core.abort_requests([output.request_id])
            open_sessions.remove(index)
        if not open_sessions:
            return replies
    raise AssertionError(f"a session never ends: {replies}")


def replies_in_turn(llm, pieces, fields):
    """What a session must get: each reply but for its last token joins the next prompt."""
    prompt, replies = [], []
    for piece in pieces:
        prompt += piece.encode()
        (reply,) = run(llm, [({"prompt_token_ids": [*prompt]}, fields)])
        replies.append(reply.tokens)
        prompt += reply.tokens[:-1]
    return replies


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
