"""Streams a step's tokens one at a time, in a server that parses reasoning or tool calls.

Several of the host's parsers advance one state for each delta, and drop the rest of a longer one.
Here every parser gets the deltas that it would get without speculation.
"""

import copy
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from vllm.outputs import CompletionOutput, RequestOutput
from vllm.reasoning import ReasoningParserManager
from vllm.tool_parsers import ToolParserManager
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.detokenizer import BaseIncrementalDetokenizer
from vllm.v1.engine.output_processor import OutputProcessor, RequestOutputCollector, RequestState

from ascend_spec.hosts.patching import (
    Mixin,
    Stock,
    Wrapper,
    inject_mixin,
    override,
    set_existing_attrs,
)

_UNPARSED = "cmpl-"  # The ids of /v1/completions, which is spared the further chunks.


class StreamsTokenByToken(Wrapper):
    HOST = OutputProcessor

    @override
    def add_request(self, stock: Stock, request: EngineCoreRequest, *args: Any, **kw: Any) -> None:
        stock(request, *args, **kw)
        # These hold the parsers that this process has loaded.
        parses = ToolParserManager.tool_parsers or ReasoningParserManager.reasoning_parsers
        state: RequestState | None = self.host.request_states.get(request.request_id)
        if not (parses and state and state.queue and state.queue.aggregate):
            return
        queue, detokenizer = state.queue, state.detokenizer
        is_new = isinstance(detokenizer, BaseIncrementalDetokenizer) and not isinstance(
            detokenizer, _TokenEnds
        )
        if is_new and not state.external_req_id.startswith(_UNPARSED):
            if not isinstance(queue, _SplittingQueue):  # The `n` samples of a request share it.
                inject_mixin(queue, _SplittingQueue).start()
            queue.detokenizers[state.request_index] = inject_mixin(detokenizer, _TokenEnds).start()


class _TokenEnds(Mixin):
    """Remembers how much text the detokenizer could have released after each token."""

    HOST = BaseIncrementalDetokenizer

    def start(self) -> "_TokenEnds":
        self._ends: dict[int, int] = {}  # By the number of tokens.
        self._num_tokens_sent = self._num_chars_sent = 0
        return self

    @override
    def decode_next(self, next_token_id: int) -> str:
        text = super().decode_next(next_token_id)
        released = len(self.output_text) + len(text) - self.stop_buffer_length
        self._ends[self.num_output_tokens()] = released
        return text

    def split(self, delta: CompletionOutput) -> Iterator[CompletionOutput]:
        """Yields a delta for each token. The last has the rest of the text, and any finish."""
        sent, last, cut = self._num_tokens_sent, max(len(delta.token_ids) - 1, 0), 0
        ends = [self._ends.pop(sent + 1 + place, 0) for place in range(last + 1)]
        for place in range(last):
            end, token = max(ends[place] - self._num_chars_sent, cut), slice(place, place + 1)
            logprobs = delta.logprobs and delta.logprobs[token]
            yield CompletionOutput(
                delta.index, delta.text[cut:end], delta.token_ids[token], None, logprobs
            )
            cut = end
        self._num_tokens_sent += len(delta.token_ids)
        self._num_chars_sent += len(delta.text)
        logprobs = delta.logprobs and delta.logprobs[last:]
        yield replace(
            delta, text=delta.text[cut:], token_ids=delta.token_ids[last:], logprobs=logprobs
        )


class _SplittingQueue(Mixin):
    HOST = RequestOutputCollector

    def start(self) -> None:
        self.detokenizers: dict[int, _TokenEnds] = {}
        self._pieces: deque[RequestOutput] = deque()

    @override
    async def get(self) -> Any:
        return self._pieces.popleft() if self._pieces else self._first_of(await super().get())

    @override
    def get_nowait(self) -> Any:
        return self._pieces.popleft() if self._pieces else self._first_of(super().get_nowait())

    def _first_of(self, result: Any) -> Any:
        """Returns the first piece of an output, and keeps the others."""
        if result is None or not result.outputs:
            return result
        deltas = [
            d for whole in result.outputs for d in self.detokenizers[whole.index].split(whole)
        ]
        for delta in deltas:
            piece = copy.copy(result)
            set_existing_attrs(
                piece, outputs=[delta], finished=result.finished and delta is deltas[-1]
            )
            logprobs = result.prompt_logprobs if delta is deltas[0] else None
            set_existing_attrs(piece, prompt_logprobs=logprobs)
            self._pieces.append(piece)
        return self._pieces.popleft()
