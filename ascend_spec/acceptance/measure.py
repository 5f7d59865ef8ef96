"""Sends prompts to an engine or a server, and reads its counters around each group."""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from tqdm import tqdm

from ascend_spec.acceptance.counts import Counts
from ascend_spec.acceptance.metrics import RESET_NOTE, Snapshot
from ascend_spec.acceptance.prompts import Prompt
from ascend_spec.acceptance.report import Report, Timing
from ascend_spec.tools import ToolError


@dataclass(frozen=True)
class Reply:
    tokens: int
    decode_seconds: float  # From the first token to the last.


class Source(Protocol):
    def snapshot(self) -> Snapshot: ...

    def generate(
        self, prompts: Sequence[Prompt], sampling: dict[str, Any], concurrency: int
    ) -> Iterator[Reply]: ...


@dataclass
class Measurement:
    """It adds to `report` as it goes, so that an interrupted run keeps its finished work."""

    source: Source
    report: Report
    prompts: Sequence[Prompt]
    sampling: dict[str, Any]

    def run(self, concurrency: int, batch_sizes: Sequence[int]) -> None:
        self._last = self.source.snapshot()
        if not self._last.speculates and not batch_sizes:
            raise ToolError(
                f"{self.report.source} does not speculate. Start it with --speculative-config, "
                "and without --disable-log-stats."
            )
        groups = defaultdict(list)
        # Without speculation this pass only warms up for the timings.
        for prompt in self.prompts if self._last.speculates else self.prompts[:1]:
            groups[prompt.category].append(prompt)
        rounds = [max(2 * size, 4) for size in batch_sizes]
        total = sum(map(len, groups.values())) + sum(rounds)
        with tqdm(total=total, unit="prompt", desc="generating") as self._progress:
            # The counters are the engine's as a whole, so categories cannot share a pass.
            for category, prompts in groups.items():
                self._count(category, prompts, concurrency)
            for size, count in zip(batch_sizes, rounds, strict=True):
                self._time(size, list(itertools.islice(itertools.cycle(self.prompts), count)))

    def _count(self, category: str, prompts: Sequence[Prompt], concurrency: int) -> None:
        replies: list[Reply] = []
        try:
            for reply in self.source.generate(prompts, self.sampling, concurrency):
                replies.append(reply)
                self._progress.update()
        except (KeyboardInterrupt, ToolError):
            self._keep_what_is_counted(category)
            raise
        self.report.add(self._change(sum(reply.tokens for reply in replies)), category)

    def _keep_what_is_counted(self, category: str) -> None:
        try:
            self.report.add(self.source.snapshot().since(self._last)[0], category)
        except ToolError:
            self.report.note(f"The counters for category {category!r} could not be read.")

    def _time(self, batch_size: int, prompts: Sequence[Prompt]) -> None:
        replies = []
        # Replies of one length keep the batch full.
        for reply in self.source.generate(
            prompts, {**self.sampling, "ignore_eos": True}, batch_size
        ):
            replies.append(reply)
            self._progress.update()
        counts = self._change(sum(reply.tokens for reply in replies))
        paces = [reply.decode_seconds / (reply.tokens - 1) for reply in replies if reply.tokens > 1]
        if not paces or not max(paces):
            raise ToolError("the replies are too short to time. Raise --max-tokens.")
        self.report.timings.append(Timing(batch_size, statistics.fmean(paces), counts))

    def _change(self, sent_tokens: int) -> Counts:
        earlier, self._last = self._last, self.source.snapshot()
        counts, reset = self._last.since(earlier)
        if reset:
            self.report.note(RESET_NOTE)
        # A step that ends a request may count a few tokens more than it returns.
        elif (counts.output_tokens or 0) > sent_tokens * 1.1 + len(counts.per_position):
            self.report.note("Other traffic reached the server, and is part of these figures.")
        return replace(counts, output_tokens=sent_tokens)
