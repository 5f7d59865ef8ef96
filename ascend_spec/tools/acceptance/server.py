"""Gets replies and counters from a running server."""

import time
from collections.abc import Iterator, Sequence
from multiprocessing.pool import ThreadPool
from typing import Any

from ascend_spec.tools import ToolError
from ascend_spec.tools.acceptance.measure import Reply
from ascend_spec.tools.acceptance.metrics import Snapshot
from ascend_spec.tools.acceptance.prompts import Prompt
from ascend_spec.tools.client import Client, PromptTooLong, TargetGaveNan


class ServerSource:
    def __init__(self, client: Client) -> None:
        self._client, self.name = client, client.address

    def snapshot(self) -> Snapshot:
        parts = {}
        for server in self._client.servers:
            try:
                parts[server.address] = Snapshot.parse(server.metrics())
            except ValueError as error:
                raise ToolError(f"{server.address}/metrics, {error}.") from error
        return Snapshot.of_servers(parts)

    def generate(self, prompts: Sequence[Prompt], concurrency: int) -> Iterator[Reply]:
        # Unlike an executor's, this pool's threads do not hold up an exit on Ctrl-C.
        with ThreadPool(min(concurrency, len(prompts))) as pool:
            yield from pool.imap_unordered(self.chat, prompts)

    def chat(self, prompt: Prompt) -> Reply:
        usage = {"include_usage": True, "continuous_usage_stats": True}
        body = chat_body(prompt) | {"stream_options": usage}
        sent, arrivals, tokens, steps = time.perf_counter(), [], 0, 0
        try:
            for event in self._client.stream("/v1/chat/completions", body):
                arrivals.append(time.perf_counter())
                before, tokens = tokens, (event.get("usage") or {}).get("completion_tokens", tokens)
                steps += tokens > before
        except PromptTooLong:
            return Reply(prompt, is_too_long=True)
        except TargetGaveNan:
            return Reply(prompt, gave_nan=True)
        decoding = arrivals[-1] - arrivals[0] if arrivals else 0.0
        return Reply(prompt, tokens, steps, decoding, time.perf_counter() - sent)


def chat_body(prompt: Prompt) -> dict[str, Any]:
    body: dict[str, Any] = {"messages": prompt.messages, **prompt.sampling}
    # Tools are still in the prompt, and the server then needs no parser for calls.
    return body | ({"tools": prompt.tools, "tool_choice": "none"} if prompt.tools else {})
