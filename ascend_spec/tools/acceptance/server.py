"""Gets replies and counters from a running server."""

import time
from collections.abc import Iterator, Sequence
from multiprocessing.pool import ThreadPool
from typing import Any

from ascend_spec.tools import ToolError
from ascend_spec.tools.acceptance.measure import Reply
from ascend_spec.tools.acceptance.metrics import Snapshot
from ascend_spec.tools.acceptance.prompts import Prompt
from ascend_spec.tools.client import Client, PromptTooLong


class ServerSource:
    def __init__(self, client: Client) -> None:
        self._client, self.name = client, client.address

    def snapshot(self) -> Snapshot:
        try:
            return Snapshot.parse(self._client.metrics())
        except ValueError as error:
            raise ToolError(f"{self._client.address}/metrics, {error}.") from error

    def generate(self, prompts: Sequence[Prompt], concurrency: int) -> Iterator[Reply]:
        # Unlike an executor's, this pool's threads do not hold up an exit on Ctrl-C.
        with ThreadPool(min(concurrency, len(prompts))) as pool:
            yield from pool.imap_unordered(self._chat, prompts)

    def _chat(self, prompt: Prompt) -> Reply:
        body = chat_body(prompt) | {"stream_options": {"include_usage": True}}
        sent, arrivals, tokens = time.perf_counter(), [], 0
        try:
            for event in self._client.stream("/v1/chat/completions", body):
                arrivals.append(time.perf_counter())
                tokens = (event.get("usage") or {}).get("completion_tokens", tokens)
        except PromptTooLong:
            return Reply(too_long=prompt)
        decoding = arrivals[-1] - arrivals[0] if arrivals else 0.0
        return Reply(tokens, decoding, seconds=time.perf_counter() - sent)


def chat_body(prompt: Prompt) -> dict[str, Any]:
    body: dict[str, Any] = {"messages": prompt.messages, **prompt.sampling}
    # Tools are still in the prompt, and the server then needs no parser for calls.
    return body | ({"tools": prompt.tools, "tool_choice": "none"} if prompt.tools else {})
