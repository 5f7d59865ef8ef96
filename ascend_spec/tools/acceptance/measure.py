"""Sends prompts to an engine or a server, and reads its counters around each group."""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from tqdm import tqdm

from ascend_spec.tools import ToolError
from ascend_spec.tools.acceptance.counts import Counts
from ascend_spec.tools.acceptance.metrics import RESET_NOTE, Snapshot
from ascend_spec.tools.acceptance.prompts import Prompt
from ascend_spec.tools.acceptance.report import Report, Timing


@dataclass(frozen=True)
class Reply:
    tokens: int = 0
    decode_seconds: float = 0.0  # From the first token to the last.
    too_long: Prompt | None = None  # If set, nothing was generated for it.
    seconds: float = 0.0  # From the request to its last token, where a server is asked.


class Source(Protocol):
    name: str

    def snapshot(self) -> Snapshot: ...

    def generate(self, prompts: Sequence[Prompt], concurrency: int) -> Iterator[Reply]: ...


def skipped_note(prompts: Sequence[Prompt]) -> str:
    starts = list(dict.fromkeys(prompt.start for prompt in prompts))
    named = ", ".join([*starts[:3], "and more"] if starts[3:] else starts)
    return f"Skipped {len(prompts)} of the prompts as too long for the context: {named}."


@dataclass
class Measurement:
    """Sends prompts and adds to `report` as it goes, so an interrupted run keeps finished work."""

    source: Source
    report: Report
    prompts: Sequence[Prompt]  # Any first part is a fair sample.
    _too_long: list[Prompt] = field(default_factory=list)

    def run(self, concurrency: int, batch_sizes: Sequence[int]) -> None:
        self._last = self.source.snapshot()
        if not self._last.speculates and not batch_sizes:
            raise ToolError(
                f"{self.source.name} does not speculate. Start it with --speculative-config, "
                "and without --disable-log-stats."
            )
        groups = defaultdict(list)
        # Without speculation this pass only warms up for the timings.
        for prompt in self.prompts if self._last.speculates else self.prompts[:1]:
            groups[prompt.category].append(prompt)
        rounds = [max(2 * size, 4) for size in batch_sizes]
        total = sum(map(len, groups.values())) + sum(rounds)
        try:
            with tqdm(total=total, unit="prompt", desc="generating") as self._progress:
                # The counters are the engine's as a whole, so categories cannot share a pass.
                for category, prompts in sorted(groups.items()):
                    self._count(category, prompts, concurrency)
                for size, count in zip(batch_sizes, rounds, strict=True):
                    self._time(size, count)
        finally:
            self.report.describe({"plugin": "off", **self._last.settings})
            if self._too_long:
                self.report.note(skipped_note(self._too_long))

    def _count(self, category: str, prompts: Sequence[Prompt], concurrency: int) -> None:
        try:
            replies = list(self._replies(prompts, concurrency))
        except (KeyboardInterrupt, ToolError):
            self._keep_what_is_counted(category)
            raise
        self.report.add_engines(self.source.name, self._changes(replies), category)

    def _keep_what_is_counted(self, category: str) -> None:
        try:
            changes, _ = self.source.snapshot().since(self._last)
            self.report.add_engines(self.source.name, changes, category)
        except ToolError:
            self.report.note(f"The counters for category {category!r} could not be read.")

    def _time(self, batch_size: int, count: int) -> None:
        # Replies of one length keep the batch full.
        fitting = [
            replace(prompt, sampling=prompt.sampling | {"ignore_eos": True})
            for prompt in self.prompts
            if prompt not in self._too_long
        ]
        prompts = list(itertools.islice(itertools.cycle(fitting), count))
        replies = list(self._replies(prompts, batch_size)) if prompts else []
        counts = sum(self._changes(replies).values(), Counts())
        paces = [reply.decode_seconds / (reply.tokens - 1) for reply in replies if reply.tokens > 1]
        if not paces or not max(paces):
            raise ToolError("the replies are too short to time. Raise --max-tokens.")
        self.report.timings.append(Timing(batch_size, statistics.fmean(paces), counts))

    def _replies(self, prompts: Sequence[Prompt], concurrency: int) -> Iterator[Reply]:
        for reply in self.source.generate(prompts, concurrency):
            self._progress.update()
            self._too_long += [reply.too_long] if reply.too_long else []
            yield reply

    def _changes(self, replies: list[Reply]) -> dict[str, Counts]:
        """Returns the change in the counters since the last snapshot, by engine."""
        earlier, self._last = self._last, self.source.snapshot()
        changes, reset = self._last.since(earlier)
        total, sent = sum(changes.values(), Counts()), sum(reply.tokens for reply in replies)
        if reset:
            self.report.note(RESET_NOTE)
        # A step that ends a request may count a few tokens more than it returns.
        elif (total.output_tokens or 0) > sent * 1.1 + len(total.per_position):
            self.report.note("Other traffic reached the server, and is part of these figures.")
        if len(changes) > 1:
            return changes
        return {"": replace(total, output_tokens=sent)}
