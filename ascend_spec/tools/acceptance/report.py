"""Holds a run's findings, and defines their JSON form, which later releases must keep reading."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ascend_spec.policy.traffic import LOOKUP
from ascend_spec.tools.acceptance.counts import Counts, Drafts

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Timing:
    batch_size: int
    seconds_per_token: float  # Of one request, after its first token.
    counts: Counts  # Without drafts in a run that does not speculate.


@dataclass
class Report:
    source: str
    counts: Counts = field(default_factory=Counts)
    categories: dict[str, Counts] = field(default_factory=dict)
    timings: list[Timing] = field(default_factory=list)
    emulated: bool = False
    complete: bool = True
    notes: list[str] = field(default_factory=list)
    replicas: dict[str, Counts] = field(default_factory=dict)  # They add up to `counts`.
    settings: dict[str, Any] = field(default_factory=dict)  # What was run, as far as is known.
    _has_the_plugin: dict[str, bool] = field(default_factory=dict, compare=False)  # By engine.

    @property
    def fleet(self) -> dict[str, Counts]:
        """Returns the replicas if there are several, and otherwise an empty dict."""
        return self.replicas if len(self.replicas) > 1 else {}

    def add_engines(
        self, process: str, engines: Mapping[str, Counts], category: str | None = None
    ) -> None:
        """Adds a process's counts. Each of its data-parallel engines counts as a replica."""
        for engine, counts in engines.items():
            name = f"{process}, {engine}" if len(engines) > 1 else process
            self.replicas[name] = self.replicas.get(name, Counts()) + counts
            self.add(counts, category)

    def note_plugins(self, process: str, engines: Mapping[str, bool]) -> None:
        """Takes whether each engine has the plugin, and names those without it among others."""
        for engine, has_it in engines.items():
            self._has_the_plugin[f"{process}, {engine}" if len(engines) > 1 else process] = has_it
        for name, has_it in self._has_the_plugin.items():
            if not has_it and any(self._has_the_plugin.values()):
                self.note(f"{name} runs without the plugin. See `ascend-spec doctor --url`.")

    def describe(self, settings: Mapping[str, Any]) -> None:
        for name, value in settings.items():
            if self.settings.setdefault(name, value) != value:
                self.note(f"Its parts differ in {name}: {self.settings[name]} and {value}.")

    def add(self, counts: Counts, category: str | None = None) -> None:
        self.counts += counts
        if category is not None:
            self.categories[category] = self.categories.get(category, Counts()) + counts

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def to_json(self) -> dict[str, Any]:
        replicas = {name: _counts_to_json(counts) for name, counts in self.fleet.items()}
        optional = {
            "replicas": replicas,
            "settings": self.settings,
            "kinds": {name: _counts_to_json(c) for name, c in self.counts.by_kind.items()},
            "contexts": {name: _counts_to_json(c) for name, c in self.counts.by_context.items()},
        }
        return {
            "format_version": FORMAT_VERSION,
            "source": self.source,
            **_counts_to_json(self.counts),
            "categories": {
                name: _counts_to_json(counts) for name, counts in self.categories.items()
            },
            "timings": [
                {
                    "batch_size": timing.batch_size,
                    "seconds_per_token": timing.seconds_per_token,
                    **_counts_to_json(timing.counts),
                }
                for timing in self.timings
            ],
            "emulated": self.emulated,
            "complete": self.complete,
            "notes": self.notes,
            **{key: value for key, value in optional.items() if value},
        }

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Report":
        if not isinstance(version := data["format_version"], int):
            raise TypeError(f"format_version must be a number, got {version!r}")
        if version != FORMAT_VERSION:
            raise ValueError(f"format version {version} needs a newer ascend-spec")
        return cls(
            source=str(data["source"]),
            counts=_counts_from_json(data),
            categories={
                name: _counts_from_json(counts) for name, counts in data["categories"].items()
            },
            timings=[
                Timing(
                    int(timing["batch_size"]),
                    float(timing["seconds_per_token"]),
                    _counts_from_json(timing),
                )
                for timing in data["timings"]
            ],
            emulated=bool(data["emulated"]),
            complete=bool(data["complete"]),
            notes=[str(note) for note in data["notes"]],
            replicas={
                name: _counts_from_json(counts) for name, counts in data.get("replicas", {}).items()
            },
            settings=dict(data.get("settings", {})),
        )


def _counts_to_json(counts: Counts) -> dict[str, Any]:
    traffic = [{**drafts._asdict(), "drafts": count} for drafts, count in counts.traffic.items()]
    sources = {
        name: {"num_draft_tokens": drafted, "num_accepted_tokens": accepted}
        for name, (drafted, accepted) in counts.by_source.items()
    }
    return {
        "total_num_output_tokens": counts.output_tokens,
        "num_drafts": counts.drafts,
        "num_draft_tokens": counts.draft_tokens,
        "num_accepted_tokens": counts.accepted,
        "num_accepted_tokens_per_position": list(counts.per_position),
        "mean_acceptance_length": counts.mean_length.value,
        "mean_acceptance_length_interval": list(counts.mean_length[1:]),
        "acceptance_per_position": [rate.value for rate in counts.cumulative],
        "acceptance_intervals": [list(rate[1:]) for rate in counts.cumulative],
        "conditional_acceptance_per_position": [rate.value for rate in counts.conditional],
        "conditional_acceptance_intervals": [list(rate[1:]) for rate in counts.conditional],
        **({"traffic": traffic} if traffic else {}),
        **({"sources": sources} if sources else {}),
        **({"num_requests": counts.requests} if counts.requests else {}),
        **({"by_prompt": dict(counts.by_prompt)} if counts.by_prompt else {}),
    }


def _counts_from_json(data: dict[str, Any]) -> Counts:
    outputs, lookup = data["total_num_output_tokens"], data.get("sources", {}).get(LOOKUP, {})
    return Counts(
        int(data["num_drafts"]),
        int(data["num_draft_tokens"]),
        int(data["num_accepted_tokens"]),
        tuple(map(int, data["num_accepted_tokens_per_position"])),
        None if outputs is None else int(outputs),
        {
            Drafts(str(row["kind"]), str(row["context"]), min(int(row["accepted"]), 255)): int(
                row["drafts"]
            )
            for row in data.get("traffic", ())
        },
        int(lookup.get("num_draft_tokens", 0)),
        int(lookup.get("num_accepted_tokens", 0)),
        int(data.get("num_requests", 0)),
        {name: (int(a), int(b)) for name, (a, b) in data.get("by_prompt", {}).items()},
    )
