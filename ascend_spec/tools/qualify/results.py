"""Holds what a qualification has measured. It has no text of a prompt or a reply.

`--save` stores these classes field by field, so a change to them is one to the stored format.
"""

import uuid
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, NonNegativeInt, PositiveInt

from ascend_spec.tools.audit.findings import Findings

Role = Literal["no speculation", "stock host", "plugin"]
ROLES: tuple[Role, Role, Role] = "no speculation", "stock host", "plugin"
PLAIN, STOCK, PLUGIN = ROLES
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class GreedyReply(NamedTuple):
    """Has each token as a hash that is keyed by the prompt, so only equality can be read."""

    tokens: list[int]
    # Only of the server without speculation.
    top_logprobs: list[Annotated[dict[int, float], Field(min_length=1)]]
    gave_nan: bool = False


class Round(NamedTuple):
    """Describes one set of requests. Every server gets the same prompts in its nth round."""

    tokens: PositiveInt
    seconds: Seconds
    # Each request's seconds for a token, its wait for the first included.
    latencies: Annotated[list[Seconds], Field(min_length=1)]
    drafts: NonNegativeInt
    accepted: NonNegativeInt


@dataclass
class Deployment:
    """Holds what a server says of itself."""

    model: str = ""
    max_model_len: int | None = None
    has_a_proxy: bool = False
    emulated: bool = False
    draft_length: int = 0  # 0 without speculation.
    passes: int = 0  # The drafts that are not looked up.
    builds: list[str] = field(default_factory=list)  # Of the plugin.
    has_the_plugin: dict[str, bool] = field(default_factory=dict)  # By engine.
    may_hide_the_plugin: bool = False

    @property
    def role(self) -> Role | None:
        """Returns the role that it shows, or None if that cannot be told."""
        if not self.draft_length:
            return PLAIN
        if any(self.has_the_plugin.values()):
            return PLUGIN
        return None if self.may_hide_the_plugin else STOCK


@dataclass
class Run:
    """Holds one measurement of one server."""

    deployment: Deployment | None = None  # Once it has answered.
    start_seconds: float | None = None
    failure: str | None = None  # Why it did not start, or did not finish.
    is_at_fault: bool = False  # It died or hung, as opposed to time running out or a refusal.
    summary: list[str] = field(default_factory=list)  # The plugin's, at start-up.
    greedy: dict[str, GreedyReply] = field(default_factory=dict)  # By the prompt's name.
    audit: Findings | None = None
    rounds: dict[int, list[Round]] = field(default_factory=dict)  # By concurrency.
    nan_requests: int = 0
    # Runs that share this took their rounds by turns, so no drift lies between them.
    sitting: str = field(default_factory=lambda: uuid.uuid4().hex)


@dataclass
class Results:
    concurrencies: Annotated[list[PositiveInt], Field(min_length=1)]
    settings: dict[str, Any] = field(default_factory=dict)  # What was sent.
    command: str | None = None
    runs: dict[Role, list[Run]] = field(default_factory=dict)  # For the roles that were tried.
    doctor: list[dict[str, str]] = field(default_factory=list)  # Its findings.
    notes: list[str] = field(default_factory=list)
    complete: bool = False

    def of(self, role: Role) -> list[Run]:
        return self.runs.get(role, [])

    def deployments(self, *roles: Role) -> list[Deployment]:
        runs = (run for role in roles or ROLES for run in self.of(role))
        return [run.deployment for run in runs if run.deployment]

    @property
    def emulated(self) -> bool:
        return any(deployment.emulated for deployment in self.deployments())

    @property
    def audit(self) -> Findings | None:
        """Returns one that found a bias, or else the keenest."""
        audits = (run.audit for run in self.of(PLUGIN) if run.audit and run.audit.checks)
        return min(
            audits, key=lambda a: (a.verdict != "biased", a.smallest_visible_bias), default=None
        )

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def found_by_doctor(self, *topics: str) -> list[str]:
        return [found["detail"] for found in self.doctor if found["topic"] in topics]


def named(role: Role) -> str:
    return role if role == PLAIN else f"the {role}"
