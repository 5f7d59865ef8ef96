"""Each piece of a streaming input gets the reply that its whole text so far would get."""

import asyncio

import pytest

from tests.support import shapes
from tests.support.engine import Engine, engine_args, sampling_params, speculating
from tests.support.host import on_v1
from tests.support.traffic import replies_in_turn, stream_in

pytestmark = pytest.mark.extended
PIECES, GREEDY = ["hijk", "gfe", "mmaab"], {"temperature": 0, "max_tokens": 3}
SESSIONS = [
    (PIECES, GREEDY),
    (["ponm" * 31, "a", "bc", "dd"], GREEDY | {"max_tokens": 6}),  # It crosses into a new block.
    (["abc", "d", "e"], {"seed": 5, "top_k": 8, "max_tokens": 9, "stop_token_ids": [*b"jlno"]}),
]


def test_through_the_async_engine(oracle):
    async def ask(args):
        from vllm import AsyncEngineArgs
        from vllm.engine.protocol import StreamingInput
        from vllm.sampling_params import RequestOutputKind
        from vllm.v1.engine.async_llm import AsyncLLM

        async def pieces():
            for piece in PIECES:
                yield StreamingInput(prompt=piece)

        engine = AsyncLLM.from_engine_args(AsyncEngineArgs(**args))
        params = sampling_params(**GREEDY, output_kind=RequestOutputKind.DELTA)
        try:
            results = [result async for result in engine.generate(pieces(), params, "session")]
        finally:
            engine.shutdown()
        return [token for result in results for token in result.outputs[0].token_ids]

    text, expected = "", []
    for piece in PIECES:
        expected += (reply := oracle.greedy(text + piece, 3))
        text += piece + bytes(reply[:-1]).decode()
    args = engine_args(**speculating("eagle3"), async_scheduling=True)
    with Engine(start=False) as process:
        assert process.call(lambda _: asyncio.run(ask(args))) == expected


@pytest.mark.parametrize("asynchronous", [True, False])
@pytest.mark.parametrize("model", ["dense", "qwen3_5"])
def test_pieces_that_come_early_or_late(model, asynchronous):
    args = speculating("mtp") | ({} if model == "dense" else shapes.model_args(model))
    with Engine(**args, async_scheduling=asynchronous) as engine:
        expected = [engine.call(replies_in_turn, *session) for session in SESSIONS]
        for gaps in ((), (0, 0, 0), (1, 3, 2)):
            assert engine.call(stream_in, SESSIONS, gaps) == expected


@on_v1
def test_an_input_that_outgrows_the_context_fails_alone():
    with Engine(**speculating("mtp")) as engine:
        long, short = engine.call(stream_in, [(["ponm" * 40] * 2, GREEDY), (PIECES, GREEDY)])
        assert "its input has outgrown max_model_len" in long
        assert short == engine.call(replies_in_turn, PIECES, GREEDY)
