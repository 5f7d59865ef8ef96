"""Decides between go, no-go and inconclusive. Only evidence makes it either of the first two."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from ascend_spec.tools.acceptance.render import with_interval
from ascend_spec.tools.qualify.agreement import Agreement
from ascend_spec.tools.qualify.ratios import (
    FEWEST_ROUNDS,
    FIGURES,
    P99,
    SPEED,
    ratio,
    reply_length,
    rounds_at,
)
from ascend_spec.tools.qualify.results import PLAIN, PLUGIN, ROLES, STOCK, Results, Role, named
from ascend_spec.tools.qualify.speeds import Speeds

GO, NO_GO, INCONCLUSIVE = "go", "no-go", "inconclusive"
LEAST_SPEED, MOST_P99 = 0.95, 1.25
_LEAST_REPLY_LENGTH = 0.8
_FEWEST_GREEDY_TOKENS = 100


@dataclass
class Judgement:
    results: Results

    def __post_init__(self) -> None:
        self.speeds = Speeds(self.results)

    @cached_property
    def agreements(self) -> dict[Role, Agreement]:
        results = self.results
        # Another model's tokens, or a reply that a shorter context ends, would pass for wrong.
        is_alike = len({(d.model, d.max_model_len) for d in results.deployments()}) == 1
        plain = results.of(PLAIN) if is_alike else []
        return {role: Agreement.of(results.of(role), plain) for role in (STOCK, PLUGIN)}

    @property
    def peer(self) -> Role:
        """Returns what the operator would run otherwise: the stock host, unless that cannot."""
        runs = self.results.of(STOCK)
        is_proven = len(runs) > 1 or not self.results.deployments(STOCK)  # Once may be bad luck.
        return PLAIN if runs and is_proven and all(run.is_at_fault for run in runs) else STOCK

    def verdict(self) -> tuple[str, str]:
        """Returns the verdict, and its reason."""
        if faults := [*self._faults(), *self._losses()]:
            return NO_GO, "; ".join([*faults, *self._nan()])
        if doubts := [*self._nan(), *self._doubts()]:
            return INCONCLUSIVE, "; ".join(doubts)
        found = [self.speeds.comparisons[size, self.peer] for size in self.results.concurrencies]
        speeds = [comparison.figures[SPEED].value for comparison in found]
        span = " to ".join(dict.fromkeys(f"{speed:.2f}" for speed in (min(speeds), max(speeds))))
        return GO, (
            f"no wrong greedy token and no bias showed, and the plugin has {span} times the speed "
            f"of {named(self.peer)}"
            + ("" if self.peer == STOCK else ". The stock host cannot run this")
        )

    def to_measure_again(self) -> Role | None:
        """Returns the server whose second measurement the verdict waits for, if any."""
        if self.verdict()[0] != INCONCLUSIVE:
            return None
        if self.peer == STOCK and [run.is_at_fault for run in self.results.of(STOCK)] == [True]:
            return STOCK
        unsure = [role for size, role in self._unsure_speeds() if self._hangs_on_drift(size, role)]
        return next(iter(unsure), None)

    def advice(self) -> Iterator[str]:
        """Yields what the operator should know, although it does not decide about the plugin."""
        for fault in self.agreements[STOCK].faults():
            yield f"On the stock host, {fault}."
        if any(role == PLAIN for _, role in self._lost_speeds()):
            yield 'Try `ascend-spec tune`, or "draft_len_schedule": "auto".'

    def _faults(self) -> Iterator[str]:
        results = self.results
        for refusal in results.found_by_doctor("refused"):
            yield f"the plugin refuses the command: {refusal}"
        for run in results.of(PLUGIN):
            # If no server starts, the fault is the command's or the machine's.
            if run.is_at_fault and results.deployments():
                yield f"the plugin's server {run.failure}"
        for ours in results.deployments(PLUGIN):
            if any(ours.has_the_plugin.values()):
                if lacking := [name for name, has_it in ours.has_the_plugin.items() if not has_it]:
                    yield f"the plugin is off in {' and '.join(lacking)}"
            elif not ours.may_hide_the_plugin:
                yield "the plugin is off in its own server"
        if results.audit and results.audit.verdict == "biased":
            yield "sampling is biased"
        yield from self.agreements[PLUGIN].faults_beside(self.agreements[STOCK])
        for size in (size for size, role in self.speeds.comparisons if role == PLAIN):
            rounds = [rounds_at(size, results.of(role)) for role in (PLUGIN, PLAIN)]
            if (lengths := ratio(reply_length, rounds[0], rounds[1])).high < _LEAST_REPLY_LENGTH:
                yield f"replies have {lengths.value:.2f} times the length that they should have"
                break

    def _lost_speeds(self) -> list[tuple[int, Role]]:
        found = self.speeds.comparisons.items()
        return [key for key, each in found if each.with_drift(SPEED).high < LEAST_SPEED]

    def _losses(self) -> Iterator[str]:
        comparisons, lost, peer = self.speeds.comparisons, self._lost_speeds(), named(self.peer)
        for size in self.results.concurrencies:
            rivals = {r: comparisons[size, r].figures[SPEED] for s, r in comparisons if s == size}
            if any((size, role) in lost for role in rivals):
                fastest = min(rivals, key=lambda role: rivals[role].value)
                yield (
                    f"at concurrency {size} {named(fastest)} is the fastest, and the plugin has "
                    f"{with_interval(rivals[fastest], 2)} times its speed"
                )
            elif (found := comparisons.get((size, self.peer))) and (
                found.with_drift(P99).low > MOST_P99
            ):
                latency = with_interval(found.figures[P99], 2)
                yield f"its p99 latency at concurrency {size} is {latency} times that of {peer}"

    def _nan(self) -> Iterator[str]:
        if count := sum(run.nan_requests for role in ROLES for run in self.results.of(role)):
            yield (
                f"the target model's logits held NaN in {count} requests, which the plugin ends "
                "and the stock host answers with noise. Check the weights"
            )

    def _doubts(self) -> Iterator[str]:
        results, audit = self.results, self.results.audit
        if refusals := results.found_by_doctor("refused by the host"):
            yield f"the host itself refuses the command: {refusals[0]}"
            return
        if not results.complete:
            yield "the run did not finish"
        for role in ROLES:
            runs = results.of(role) if role != STOCK or self.peer == STOCK else []
            for run in runs:
                if run.failure and all(each.failure for each in runs):
                    again = ", so measure it again" if run.deployment else ""
                    yield f"the server for {named(role)} {run.failure}{again}"
                elif run.deployment and (shown := run.deployment.role) not in (role, None):
                    yield f"the server for {named(role)} shows the role of {named(shown or role)}"
        if any(ours.role is None for ours in results.deployments(PLUGIN)):
            yield (
                "it cannot tell whether the plugin is on, as vLLM's Rust frontend does not show "
                "that. See each engine's start-up summary"
            )
        if not results.deployments(PLUGIN):
            return
        if self.speeds.differences:
            yield from self.speeds.differences
            yield "so there is no verdict on speed"
            return
        if self.agreements[PLUGIN].tokens < _FEWEST_GREEDY_TOKENS:
            yield f"only {self.agreements[PLUGIN].tokens} greedy tokens could be compared"
        if audit is None:
            yield "the audit did not run"
        elif audit.verdict != "unbiased":
            yield f"the audit was too short to see a bias under {audit.smallest_visible_bias:.3f}"
        yield from self._doubts_of_speed()

    def _doubts_of_speed(self) -> Iterator[str]:
        for size in self.results.concurrencies:
            if any((size, role) not in self.speeds.comparisons for role in (self.peer, PLAIN)):
                yield f"concurrency {size} had under {FEWEST_ROUNDS} rounds to compare"
        again: dict[Role, None] = {}
        for size, role in self._unsure_speeds():
            speed = with_interval(self.speeds.comparisons[size, role].figures[SPEED], 2)
            yield f"at concurrency {size}, {speed} times the speed of {named(role)} may be a loss"
            again |= {role: None} if self._hangs_on_drift(size, role) else {}
        for role in [*again][:1]:
            yield f"a machine drifts between starts, so start and measure {named(role)} once more"

    def _unsure_speeds(self) -> Iterator[tuple[int, Role]]:
        for (size, role), found in self.speeds.comparisons.items():
            speed = found.with_drift(SPEED)
            # Near 1, speculation neither pays nor harms, and that is not the plugin's doing.
            if (speed.low if role == self.peer else speed.value) < LEAST_SPEED:
                yield size, role

    def _hangs_on_drift(self, size: int, role: Role) -> bool:
        """Returns whether the rounds alone would decide, so that more of them cannot help."""
        rounds = [rounds_at(size, self.results.of(each)) for each in (PLUGIN, role)]
        _, low, high = ratio(FIGURES[SPEED], rounds[0], rounds[1])
        return not low < LEAST_SPEED <= high
