"""Holds what a qualification has measured. It has no text of a prompt or a reply."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ascend_spec.tools.acceptance.counts import Counts
from ascend_spec.tools.audit.findings import Findings

PLAIN, STOCK, PLUGIN = ROLES = "no speculation", "stock host", "plugin"


class GreedyReply(NamedTuple):
    token_ids: list[int]
    top_logprobs: list[dict[int, float]]  # Only of the server without speculation.


class Round(NamedTuple):
    """Describes one set of requests. Every server gets the same prompts in its nth round."""

    tokens: int
    seconds: float
    latencies: list[float]  # Each request's seconds for a token, its wait for the first included.
    counts: Counts


@dataclass
class Run:
    """Holds one server's part."""

    started: bool = False
    start_seconds: float | None = None
    failure: str | None = None  # Why it did not start, or did not finish.
    is_at_fault: bool = False  # It died or hung, as opposed to time running out or a refusal.
    is_plugin_on: bool = False
    speculates: bool = False
    summary: list[str] = field(default_factory=list)  # The plugin's, at start-up.
    greedy: dict[int, GreedyReply] = field(default_factory=dict)  # By the prompt's place.
    rounds: dict[int, list[Round]] = field(default_factory=dict)  # By concurrency.


@dataclass
class Results:
    concurrencies: list[int]
    settings: dict[str, Any] = field(default_factory=dict)
    runs: dict[str, Run] = field(default_factory=dict)  # By role, for those that were tried.
    audit: Findings | None = None
    doctor: list[dict[str, str]] = field(default_factory=list)  # Its findings.
    notes: list[str] = field(default_factory=list)
    emulated: bool = False
    complete: bool = False

    def found_by_doctor(self, *topics: str) -> list[str]:
        return [found["detail"] for found in self.doctor if found["topic"] in topics]
