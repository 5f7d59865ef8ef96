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
    prompt: Prompt
    tokens: int = 0
    steps: int = 0  # That gave it tokens. A slow client may see several as one.
    decode_seconds: float = 0.0  # From the first token to the last.
    seconds: float = 0.0  # From the request to its last token, where a server is asked.
    is_too_long: bool = False  # Then nothing was generated for it.
    gave_nan: bool = False


class Source(Protocol):
    name: str

    def snapshot(self) -> Snapshot: ...

    def generate(self, prompts: Sequence[Prompt], concurrency: int) -> Iterator[Reply]: ...


def _by_prompt(replies: Sequence[Reply]) -> dict[str, tuple[int, int]]:
    sums: dict[str, tuple[int, int]] = {}
    for reply in replies:
        if reply.steps > 1:  # The first token comes from the prefill.
            drafts, accepted = sums.get(name := reply.prompt.name, (0, 0))
            sums[name] = drafts + reply.steps - 1, accepted + reply.tokens - reply.steps
    return sums


def skipped_note(prompts: Sequence[Prompt]) -> str:
    each = list(dict.fromkeys(prompt.description for prompt in prompts))
    named = ", ".join([*each[:3], "and more"] if each[3:] else each)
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
            self.report.note_plugins(self.source.name, self._last.has_the_plugin)
            if self._too_long:
                self.report.note(skipped_note(self._too_long))

    def _count(self, category: str, prompts: Sequence[Prompt], concurrency: int) -> None:
        try:
            replies = list(self._replies(prompts, concurrency))
        except (KeyboardInterrupt, ToolError):
            self._keep_what_is_counted(category)
            raise
        changes, by_prompt = self._changes(replies), _by_prompt(replies)
        if len(changes) == 1:
            changes = {"": replace(changes[""], by_prompt=by_prompt)}
        else:  # Nothing says which engine had which prompt, and a repeated one adds nothing.
            most = -(-len(by_prompt) // len(changes))
            changes = {n: replace(c, requests=min(c.requests, most)) for n, c in changes.items()}
            self.report.add(Counts(by_prompt=by_prompt), category)
        self.report.add_engines(self.source.name, changes, category)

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
            self._too_long += [reply.prompt] if reply.is_too_long else []
            if reply.gave_nan:
                self.report.note(
                    "The target model's logits held NaN in some requests, which ended."
                )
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
