"""Sends one server its requests: greedy ones, the audit's, and timed rounds."""

import hashlib
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from multiprocessing.pool import ThreadPool
from pathlib import PurePath

from ascend_spec import emulator
from ascend_spec.tools import ToolError
from ascend_spec.tools.acceptance.counts import Counts
from ascend_spec.tools.acceptance.prompts import Prompt
from ascend_spec.tools.acceptance.server import ServerSource, chat_body
from ascend_spec.tools.audit.findings import Findings
from ascend_spec.tools.audit.remote import audit_server
from ascend_spec.tools.client import Client, PromptTooLong, TargetGaveNan
from ascend_spec.tools.qualify.budget import share_of
from ascend_spec.tools.qualify.results import (
    PLAIN,
    PLUGIN,
    Deployment,
    GreedyReply,
    Results,
    Role,
    Round,
    Run,
    named,
)
from ascend_spec.tools.secrecy import shown_model

_GREEDY_PROMPTS, _GREEDY_TOKENS, _GREEDY_AT_ONCE, _TOP = 64, 64, 8, 5
_AUDIT_TOKENS, _AUDIT_AT_ONCE = 20_000, 16
_GREEDY_SHARE = 0.35  # Of the time for the plugin's checks. The audit has the rest.


def deployment_at(client: Client) -> Deployment:
    snapshot = ServerSource(client).snapshot()
    if not snapshot.engines:
        raise ToolError(f"{client.address} has no counters. Start it without --disable-log-stats.")
    setups = [state.setup for state in snapshot.plugins.values() if state.setup]
    length = len(snapshot.total.per_position)
    return Deployment(
        # By its folder's name, since the served name is free, and the mount may differ.
        model=shown_model(PurePath(client.model_card.get("root") or client.model).name),
        max_model_len=client.model_card.get("max_model_len"),
        has_a_proxy=bool(client.behind),
        emulated=emulator.METRIC in client.metrics(),
        draft_length=length,
        passes=max((int(setup.get("passes") or length) for setup in setups), default=length),
        builds=sorted({setup.get("build") or setup["version"] for setup in setups}),
        has_the_plugin=snapshot.has_the_plugin,
        may_hide_the_plugin=client.may_hide_the_plugin,
    )


@dataclass
class Examination:
    """Adds to `run` as it goes, so an interrupted one keeps finished work."""

    results: Results
    role: Role
    run: Run
    client: Client
    prompts: Sequence[Prompt]
    say: Callable[[str], None]

    def __post_init__(self) -> None:
        self._source = ServerSource(self.client)

    def identify(self) -> None:
        self.run.deployment = deployment_at(self.client)
        if not self.run.summary and (state := self._source.snapshot().settings.get("plugin")):
            self.run.summary = [f"version, rule and back end: {state}"]

    def check(self, deadline: float) -> None:
        """Gathers the evidence on whether its tokens are right."""
        self.say(f"{self.role}: greedy replies")
        self._ask_greedily(share_of(deadline, _GREEDY_SHARE if self.role == PLUGIN else 1))
        if self.role == PLUGIN:
            self.say(f"{self.role}: the audit")
            audit = self.run.audit = Findings("")
            self.run.nan_requests += audit_server(
                audit,
                self.client,
                _AUDIT_TOKENS,
                _AUDIT_AT_ONCE,
                lambda: time.monotonic() > deadline,
            )

    def warm_up(self) -> None:
        """Sends a batch of each size, as the first may still compile something."""
        short = [replace(p, sampling=p.sampling | {"max_tokens": 4}) for p in self.prompts]
        for size in self.results.concurrencies:
            list(self._source.generate(_cycled(short, -size, size), size))

    def time_a_round(self, number: int) -> None:
        """Lets the concurrencies take turns, so that a drift in the machine meets them all."""
        sizes = self.results.concurrencies
        for place, size in enumerate(sizes):
            self.say(f"{self.role}: round {number + 1} at concurrency {size}")
            first = 2 * (number * sum(sizes) + sum(sizes[:place]))
            measured = self._round(_cycled(self.prompts, first, 2 * size), size)
            self.run.rounds.setdefault(size, []).extend(measured)

    def _ask_greedily(self, deadline: float) -> None:
        distinct = list({prompt.name: prompt for prompt in self.prompts}.values())[:_GREEDY_PROMPTS]
        if answered := {name for run in self.results.of(PLUGIN) for name in run.greedy}:
            distinct = [prompt for prompt in distinct if prompt.name in answered]

        def ask(prompt: Prompt) -> None:
            if time.monotonic() < deadline and (reply := self._greedy_reply(prompt)):
                self.run.greedy[prompt.name] = reply

        with ThreadPool(_GREEDY_AT_ONCE) as pool:
            list(pool.imap_unordered(ask, distinct))
        self.run.nan_requests += sum(reply.gave_nan for reply in self.run.greedy.values())

    def _greedy_reply(self, prompt: Prompt) -> GreedyReply | None:
        def hashed(place: int, token: int | str) -> int:
            text = f"{place} {str(token).removeprefix('token_id:')}".encode()
            digest = hashlib.blake2b(text, digest_size=4, key=key).digest()
            return int.from_bytes(digest, "big")

        length, key = min(prompt.sampling["max_tokens"], _GREEDY_TOKENS), prompt.digest
        # Penalties are off, so that the likeliest token by the raw logprobs is the one chosen.
        sampling = {"temperature": 0, "max_tokens": length, "repetition_penalty": 1.0}
        body = chat_body(replace(prompt, sampling=sampling)) | {"return_token_ids": True}
        if self.role == PLAIN:
            body |= {"logprobs": True, "top_logprobs": _TOP, "return_tokens_as_token_ids": True}
        try:
            (choice,) = self.client.post("/v1/chat/completions", body)["choices"]
            tops = [
                {hashed(place, entry["token"]): entry["logprob"] for entry in at["top_logprobs"]}
                for place, at in enumerate(
                    choice["logprobs"]["content"] if self.role == PLAIN else ()
                )
            ]
            return GreedyReply([hashed(*each) for each in enumerate(choice["token_ids"])], tops)
        except PromptTooLong:
            return None
        except TargetGaveNan:
            return GreedyReply([], [], gave_nan=True)
        except (LookupError, TypeError, ValueError) as error:
            raise ToolError(f"{self.client.address} returned no token ids.") from error

    def _round(self, prompts: list[Prompt], concurrency: int) -> list[Round]:
        before, start = self._source.snapshot(), time.perf_counter()
        replies = list(self._source.generate(prompts, concurrency))
        seconds, tokens = time.perf_counter() - start, sum(reply.tokens for reply in replies)
        counts = sum(self._source.snapshot().since(before)[0].values(), Counts())
        failed = sum(reply.gave_nan for reply in replies)
        self.run.nan_requests += failed
        if any(reply.is_too_long for reply in replies):
            self.results.note("Prompts that are too long for the context were skipped.")
        most = 1.1 * (tokens + len(replies) * len(counts.per_position))
        if (counts.output_tokens or 0) > most and not failed:
            self.results.note(f"Other traffic reached the server for {named(self.role)}.")
        if (counts.output_tokens or 0) < 0.75 * tokens:
            raise ToolError(
                f"its counters show {counts.output_tokens or 0} of the {tokens} tokens that it "
                "gave. After the proxy's address, give those of all decode nodes behind it."
            )
        latencies = [reply.seconds / reply.tokens for reply in replies if reply.tokens]
        return [Round(tokens, seconds, latencies, counts.drafts, counts.accepted)] if tokens else []


def _cycled(prompts: Sequence[Prompt], first: int, count: int) -> list[Prompt]:
    return [prompts[place % len(prompts)] for place in range(first, first + count)]
