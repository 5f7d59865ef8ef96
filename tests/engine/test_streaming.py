"""A streamed reply has the reasoning, content and tool calls of the unstreamed one."""

import asyncio
import itertools

import pytest
from vllm.tool_parsers import ToolParserManager

from tests.support.chat_formats import FORMATS, ask, compare_streams, reciting_server

OTHERS = [parser for parser in FORMATS if parser != "deepseek_v31"]


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    with reciting_server(tmp_path_factory.mktemp("deepseek"), "deepseek_v31", 0, 6) as started:
        yield started


def test_deepseeks_calls_keep_their_arguments(deepseek):
    server, cases = deepseek
    assert compare_streams(server, cases) == []
    accepted = server.metric("vllm:spec_decode_num_accepted_tokens_total")
    assert accepted > server.metric("vllm:spec_decode_num_drafts_total")


@pytest.mark.parametrize("fields", [{"n": 2, "temperature": 0.1}, {"max_tokens": 2}])
def test_several_samples_and_replies_that_are_cut_short(deepseek, fields):
    server, cases = deepseek
    for prompt, _ in cases:
        assert ask(server, prompt, True, **fields) == ask(server, prompt, False, **fields)


def merge_no_steps():
    """A front end that falls behind its engine would give the parsers several tokens at once."""
    from vllm.v1.engine import async_llm, output_processor

    class Queue(asyncio.Queue):
        def __init__(self, output_kind, request_id):
            super().__init__()
            self.request_id, self.put, self.close = request_id, self.put_nowait, lambda: None

        def get_nowait(self):
            return None if self.empty() else super().get_nowait()

    async_llm.RequestOutputCollector = output_processor.RequestOutputCollector = Queue


@pytest.mark.extended
def test_with_stop_strings_a_stream_is_that_of_no_speculation(deepseek, tmp_path):
    """The host then holds text back from its parsers, so neither need equal the whole reply."""
    server, cases = deepseek
    without_drafts = {"drafts": 0, "before": merge_no_steps}
    with reciting_server(tmp_path, "deepseek_v31", 0, 6, **without_drafts) as (plain, _):
        for (prompt, _), stop in itertools.product(cases, (["lima today", "town"], ["in"])):
            assert ask(server, prompt, True, stop=stop) == ask(plain, prompt, True, stop=stop)


def test_each_chunk_has_its_own_tokens_logprob(deepseek):
    server, ((prompt, _), *_) = deepseek
    asked = {"model": server.model, "temperature": 0, "max_tokens": 12, "stream": True}
    asked["extra_body"] = {"return_token_ids": True, "return_tokens_as_token_ids": True}
    messages = [{"role": "user", "content": prompt}]
    _, *chunks = server.client.chat.completions.create(messages=messages, logprobs=True, **asked)
    for (choice,) in (chunk.choices for chunk in chunks):
        assert [entry.token for entry in choice.logprobs.content] == [
            f"token_id:{token}" for token in choice.token_ids
        ]
    plain = list(server.client.completions.create(prompt=prompt, **asked))
    assert len(plain) < len(chunks) == sum(len(chunk.choices[0].token_ids) for chunk in plain)


@pytest.mark.extended
@pytest.mark.parametrize("parser", OTHERS)
def test_the_parsers_that_the_recipes_name(tmp_path, parser):
    if parser not in ToolParserManager.list_registered():
        pytest.skip("this release lacks the parser")
    with reciting_server(tmp_path, parser, 0, 6) as (server, cases):
        assert compare_streams(server, cases) == []


@pytest.mark.extended
def test_the_stock_host_cuts_calls_short(tmp_path):
    with reciting_server(tmp_path, "deepseek_v31", 0, 6, env={"ASCEND_SPEC": "0"}) as started:
        assert any(whole.calls != got.calls for whole, (got,) in compare_streams(*started))
