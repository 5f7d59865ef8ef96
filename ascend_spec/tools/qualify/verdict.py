"""Decides between go, no-go and inconclusive. Only evidence makes it either of the first two."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from ascend_spec.tools.acceptance.counts import Estimate
from ascend_spec.tools.acceptance.render import with_interval
from ascend_spec.tools.qualify.agreement import Agreement
from ascend_spec.tools.qualify.ratios import FEWEST_ROUNDS, P99, SPEED, ratios
from ascend_spec.tools.qualify.results import PLAIN, PLUGIN, ROLES, STOCK, Results, Run

GO, NO_GO, INCONCLUSIVE = "go", "no-go", "inconclusive"
# Servers run in turn, so the intervals cannot show a machine that drifts between them.
LEAST_SPEED, MOST_P99 = 0.95, 1.25
_FEWEST_GREEDY_TOKENS = 100


@dataclass
class Judgement:
    results: Results

    def run(self, role: str) -> Run:
        return self.results.runs.get(role, Run())

    @cached_property
    def agreements(self) -> dict[str, Agreement]:
        return {role: Agreement.of(self.run(role), self.run(PLAIN)) for role in (STOCK, PLUGIN)}

    @cached_property
    def ratios(self) -> dict[tuple[int, str], dict[str, Estimate]]:
        """Returns the plugin's figures over another server's, by concurrency and its role."""
        return {
            (size, role): ratios(*(self.run(r).rounds.get(size, []) for r in (PLUGIN, role)))
            for size in self.results.concurrencies
            for role in (STOCK, PLAIN)
        }

    @property
    def peer(self) -> str:
        """Returns what the operator would run otherwise: the stock host, unless that cannot."""
        return PLAIN if self.run(STOCK).is_at_fault else STOCK

    def verdict(self) -> tuple[str, str]:
        """Returns the verdict, and its reason."""
        if faults := list(self._faults()):
            return NO_GO, "; ".join(faults)
        if doubts := list(self._doubts()):
            return INCONCLUSIVE, "; ".join(doubts)
        speeds = [self.ratios[size, self.peer][SPEED].value for size in self.results.concurrencies]
        span = " to ".join(dict.fromkeys(f"{speed:.2f}" for speed in (min(speeds), max(speeds))))
        return GO, (
            f"no wrong greedy token and no bias showed, and the plugin has {span} times the speed "
            f"of {_named(self.peer)}"
        )

    def advice(self) -> Iterator[str]:
        """Yields what the operator should know, although it does not decide about the plugin."""
        speeds = {size: self.ratios[size, PLAIN].get(SPEED) for size in self.results.concurrencies}
        if slower := [str(size) for size, speed in speeds.items() if speed and speed.high < 1]:
            yield (
                f"At concurrency {', '.join(slower)}, speculation is slower than none. Try "
                '`ascend-spec tune`, or "draft_len_schedule": "auto".'
            )

    def _faults(self) -> Iterator[str]:
        results, plugin = self.results, self.run(PLUGIN)
        yield from (
            f"the plugin refuses the command: {d}" for d in results.found_by_doctor("refused")
        )
        # If no server starts, the fault is the command's or the machine's.
        if plugin.is_at_fault and any(run.started for run in results.runs.values()):
            yield f"the plugin's server {plugin.failure}"
        if plugin.started and not plugin.is_plugin_on:
            yield "the plugin is off in its own server"
        if results.audit and results.audit.verdict == "biased":
            yield "sampling is biased"
        if fault := self.agreements[PLUGIN].fault_beside(self.agreements[STOCK]):
            yield fault
        for size in results.concurrencies:
            found, beside = self.ratios[size, self.peer], f"that of {_named(self.peer)}"
            if found and found[SPEED].high < LEAST_SPEED:
                speed = with_interval(found[SPEED], 2)
                yield f"it is slower at concurrency {size}, with {speed} times {beside}"
            elif found and found[P99].low > MOST_P99:
                latency = with_interval(found[P99], 2)
                yield f"its p99 latency at concurrency {size} is {latency} times {beside}"

    def _doubts(self) -> Iterator[str]:
        results, audit = self.results, self.results.audit
        if refusals := results.found_by_doctor("refused by the host"):
            yield f"the host itself refuses the command: {refusals[0]}"
            return
        if not results.complete:
            yield "the run did not finish"
        for role in ROLES:
            if (failure := self.run(role).failure) and (role != STOCK or self.peer == STOCK):
                yield f"the server for {_named(role)} {failure}"
        if self.run(PLAIN).speculates or self.run(STOCK).is_plugin_on:
            yield "a server is not what its role says: it speculates, or has the plugin"
        if not self.run(PLUGIN).started:
            return
        if self.agreements[PLUGIN].tokens < _FEWEST_GREEDY_TOKENS:
            yield f"only {self.agreements[PLUGIN].tokens} greedy tokens could be compared"
        if audit is None:
            yield "the audit did not run"
        elif audit.verdict != "unbiased":
            yield f"the audit was too short to see a bias under {audit.smallest_visible_bias:.3f}"
        for size in results.concurrencies:
            if not (found := self.ratios[size, self.peer]):
                yield f"concurrency {size} had under {FEWEST_ROUNDS} rounds to compare"
            elif found[SPEED].low < LEAST_SPEED:
                speed = with_interval(found[SPEED], 2)
                yield f"at concurrency {size}, a speed of {speed} times may be too slow"


def _named(role: str) -> str:
    return role if role == PLAIN else f"the {role}"
