"""A running server as the source of replies and counters."""

import time
from collections.abc import Iterator, Sequence
from multiprocessing.pool import ThreadPool
from typing import Any

from ascend_spec.acceptance.measure import Reply
from ascend_spec.acceptance.metrics import Snapshot
from ascend_spec.acceptance.prompts import Prompt
from ascend_spec.tools import ToolError
from ascend_spec.tools.client import Client


class ServerSource:
    def __init__(self, client: Client) -> None:
        self._client = client

    def snapshot(self) -> Snapshot:
        try:
            return Snapshot.parse(self._client.metrics())
        except ValueError as error:
            raise ToolError(f"{self._client.address}/metrics, {error}.") from error

    def generate(
        self, prompts: Sequence[Prompt], sampling: dict[str, Any], concurrency: int
    ) -> Iterator[Reply]:
        # Unlike an executor's, this pool's threads do not hold up an exit on Ctrl-C.
        with ThreadPool(min(concurrency, len(prompts))) as pool:
            yield from pool.imap_unordered(lambda prompt: self._chat(prompt, sampling), prompts)

    def _chat(self, prompt: Prompt, sampling: dict[str, Any]) -> Reply:
        body = {"messages": prompt.messages, "stream_options": {"include_usage": True}, **sampling}
        arrivals, tokens = [], 0
        for event in self._client.stream("/v1/chat/completions", body):
            arrivals.append(time.perf_counter())
            tokens = (event.get("usage") or {}).get("completion_tokens", tokens)
        return Reply(tokens, arrivals[-1] - arrivals[0] if arrivals else 0.0)
