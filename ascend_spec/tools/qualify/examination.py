"""Sends one server its requests: greedy ones, the audit's, and then timed rounds."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from multiprocessing.pool import ThreadPool

from ascend_spec import emulator
from ascend_spec.tools import ToolError
from ascend_spec.tools.acceptance.counts import Counts
from ascend_spec.tools.acceptance.prompts import Prompt
from ascend_spec.tools.acceptance.server import ServerSource, chat_body
from ascend_spec.tools.audit.findings import Findings
from ascend_spec.tools.audit.remote import audit_server
from ascend_spec.tools.client import Client, PromptTooLong
from ascend_spec.tools.qualify.budget import share_of
from ascend_spec.tools.qualify.results import PLAIN, PLUGIN, GreedyReply, Results, Round

_GREEDY_PROMPTS, _GREEDY_TOKENS, _GREEDY_AT_ONCE, _TOP = 64, 64, 8, 5
_AUDIT_TOKENS, _AUDIT_AT_ONCE = 20_000, 16
_MOST_ROUNDS = 50
# The most that each may take of the time that is left when it starts.
_GREEDY_SHARE, _AUDIT_SHARE = 0.2, 0.45


@dataclass
class Examination:
    """Adds to `results` as it goes, so an interrupted run keeps finished work."""

    results: Results
    role: str
    client: Client
    prompts: Sequence[Prompt]
    say: Callable[[str], None]

    def __post_init__(self) -> None:
        self._run, self._source = self.results.runs[self.role], ServerSource(self.client)

    def run(self, deadline: float) -> None:
        snapshot = self._source.snapshot()
        self._run.speculates = snapshot.speculates
        self._run.is_plugin_on = "plugin" in snapshot.settings
        if self._run.is_plugin_on and not self._run.summary:
            self._run.summary = [f"version, rule and back end: {snapshot.settings['plugin']}"]
        self._run.started = True
        self.results.emulated |= emulator.METRIC in self.client.metrics()
        self.say("greedy replies")
        self._ask_greedily(share_of(deadline, _GREEDY_SHARE))
        if self.role == PLUGIN:
            self.say("the audit")
            self._audit(share_of(deadline, _AUDIT_SHARE))
        self._time(deadline)

    def _ask_greedily(self, deadline: float) -> None:
        distinct = list({str(prompt.messages): prompt for prompt in self.prompts}.values())
        places = list(range(min(len(distinct), _GREEDY_PROMPTS)))
        if self.role != PLAIN and PLAIN in self.results.runs:  # Others could not be compared.
            places = sorted(self.results.runs[PLAIN].greedy) or places[:1]

        def ask(place: int) -> None:
            if time.monotonic() < deadline and (reply := self._greedy_reply(distinct[place])):
                self._run.greedy[place] = reply

        with ThreadPool(_GREEDY_AT_ONCE) as pool:
            list(pool.imap_unordered(ask, places))

    def _greedy_reply(self, prompt: Prompt) -> GreedyReply | None:
        length = min(prompt.sampling["max_tokens"], _GREEDY_TOKENS)
        # Penalties are off, so that the likeliest token by the raw logprobs is the one chosen.
        sampling = {"temperature": 0, "max_tokens": length, "repetition_penalty": 1.0}
        body = chat_body(replace(prompt, sampling=sampling)) | {"return_token_ids": True}
        if self.role == PLAIN:
            body |= {"logprobs": True, "top_logprobs": _TOP, "return_tokens_as_token_ids": True}
        try:
            (choice,) = self.client.post("/v1/chat/completions", body)["choices"]
            tops = [
                {
                    int(e["token"].removeprefix("token_id:")): e["logprob"]
                    for e in at["top_logprobs"]
                }
                for at in (choice["logprobs"]["content"] if self.role == PLAIN else ())
            ]
            return GreedyReply(list(choice["token_ids"]), tops)
        except PromptTooLong:
            return None
        except (LookupError, TypeError, ValueError) as error:
            raise ToolError(f"{self.client.address} returned no token ids.") from error

    def _audit(self, deadline: float) -> None:
        def is_enough() -> bool:
            return time.monotonic() > deadline

        self.results.audit = Findings("")
        audit_server(self.results.audit, self.client, _AUDIT_TOKENS, _AUDIT_AT_ONCE, is_enough)

    def _time(self, deadline: float) -> None:
        """Lets the concurrencies take turns, so that a drift in the machine meets them all."""
        sizes, rounds = self.results.concurrencies, self._run.rounds
        # The first batch of a size may still compile something.
        short = [replace(p, sampling=p.sampling | {"max_tokens": 4}) for p in self.prompts]
        for size in sizes:
            list(self._source.generate(_cycled(short, -size, size), size))
        for number in range(_MOST_ROUNDS):
            for place, size in enumerate(sizes):
                own = rounds.setdefault(size, [])
                if own and time.monotonic() + max(each.seconds for each in own) > deadline:
                    return
                self.say(f"round {number + 1} at concurrency {size}")
                first = 2 * (number * sum(sizes) + sum(sizes[:place]))
                own += self._round(_cycled(self.prompts, first, 2 * size), size)

    def _round(self, prompts: list[Prompt], concurrency: int) -> list[Round]:
        before, start = self._source.snapshot(), time.perf_counter()
        replies = [reply for reply in self._source.generate(prompts, concurrency) if reply.tokens]
        seconds = time.perf_counter() - start
        counts = sum(self._source.snapshot().since(before)[0].values(), Counts())
        latencies = [reply.seconds / reply.tokens for reply in replies]
        notes = {
            "Prompts that are too long for the context were skipped.": len(replies) < len(prompts),
            f"Other traffic reached the server for {self.role}.": (counts.output_tokens or 0)
            > 1.1 * sum(reply.tokens + len(counts.per_position) for reply in replies),
        }
        self.results.notes += [
            n for n, holds in notes.items() if holds and n not in self.results.notes
        ]
        tokens = sum(reply.tokens for reply in replies)
        return [Round(tokens, seconds, latencies, counts)] if replies else []


def _cycled(prompts: Sequence[Prompt], first: int, count: int) -> list[Prompt]:
    return [prompts[place % len(prompts)] for place in range(first, first + count)]
