"""Parses the counters in Prometheus text."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from ascend_spec.policy import traffic
from ascend_spec.tools.acceptance.counts import Counts, Drafts
from ascend_spec.tools.secrecy import shown_model

DRAFTS = "vllm:spec_decode_num_drafts"
DRAFT_TOKENS = "vllm:spec_decode_num_draft_tokens"
ACCEPTED = "vllm:spec_decode_num_accepted_tokens"
PER_POSITION = "vllm:spec_decode_num_accepted_tokens_per_pos"
OUTPUT_TOKENS = "vllm:generation_tokens"
REQUESTS = "vllm:request_success"
PLUGIN = "ascend_spec:info"
RESET_NOTE = "The counters were reset during the run; what came just before that is missing."

_STARTED = "process_start_time_seconds"
_FALLBACK, _DIFFERS = "ascend_spec:fallback", "ascend_spec:engine_differs"
_BY_SOURCE = traffic.DRAFTED_METRIC, traffic.ACCEPTED_METRIC
NAMES: tuple[str, ...] = DRAFTS, DRAFT_TOKENS, ACCEPTED, PER_POSITION, OUTPUT_TOKENS, _STARTED
NAMES += PLUGIN, traffic.SETUP_METRIC, _FALLBACK, _DIFFERS
NAMES += tuple(
    f"{n}_total" for n in (traffic.METRIC, REQUESTS, *_BY_SOURCE, *traffic.TIMED_METRICS)
)
_Labels = tuple[tuple[str, str], ...]
_INFO = ("version", "rule", "backend")


@dataclass
class PluginState:
    """Holds what the plugin's series say of one engine."""

    setup: dict[str, str] = field(default_factory=dict)  # Empty if it lacks the plugin.
    fallbacks: list[str] = field(default_factory=list)
    is_another_build: bool = False  # Than its frontend.
    timed: dict[tuple[str, str], float] = field(default_factory=dict)  # By shape and metric.


@dataclass(frozen=True)
class Snapshot:
    engines: dict[_Labels, Counts]
    created: dict[_Labels, float]  # It shows a restart even where the counts have caught up.
    speculates: bool
    settings: dict[str, str] = field(default_factory=dict)  # The model, and the plugin's state.
    states: dict[_Labels, PluginState] = field(default_factory=dict)  # By labels less the model.

    @classmethod
    def of_servers(cls, parts: Mapping[str, "Snapshot"]) -> "Snapshot":
        """Joins those of several servers, by address, whose engines may have the same numbers."""
        if len(parts) == 1:
            return next(iter(parts.values()))

        def joined(name: str) -> dict[_Labels, Any]:
            return {
                (("server", address), *labels): value
                for address, part in parts.items()
                for labels, value in getattr(part, name).items()
            }

        settings = {name: value for part in parts.values() for name, value in part.settings.items()}
        speculates = any(part.speculates for part in parts.values())
        return cls(joined("engines"), joined("created"), speculates, settings, joined("states"))

    @classmethod
    def parse(cls, text: str) -> "Snapshot":
        """Parses `/metrics` text. Other metrics are skipped, so a pasted excerpt will do."""
        return cls.of_lines(enumerate(map(str.strip, text.split("\n")), start=1))

    @classmethod
    def of_lines(cls, lines: Iterable[tuple[int, str]]) -> "Snapshot":
        """Parses lines of `/metrics` text, each given with its line number."""
        values: dict[_Labels, dict[str, int]] = defaultdict(dict)
        positions: dict[_Labels, dict[int, int]] = defaultdict(dict)
        by_traffic: dict[_Labels, dict[Drafts, int]] = defaultdict(dict)
        looked_up, requests = Counter[tuple[_Labels, str]](), Counter[_Labels]()
        states = defaultdict[_Labels, PluginState](PluginState)
        created, settings, started = {}, {}, None
        for number, line in lines:
            if not line.startswith(NAMES):
                continue
            try:
                (sample,) = next(iter(text_string_to_metric_families(line))).samples
                labels = dict(sample.labels)
                position, _ = labels.pop("position", ""), labels.pop("finished_reason", "")
                engine, name = tuple(sorted(labels.items())), sample.name.removesuffix("_total")
                if name == traffic.METRIC:
                    kind, context, accepted = (labels.pop(label) for label in Drafts._fields)
                    ours = by_traffic[tuple(sorted(labels.items()))]
                    ours[Drafts(kind, context, min(int(accepted), 255))] = int(sample.value)
                elif name in _BY_SOURCE:
                    if labels.pop("source") == traffic.LOOKUP:
                        looked_up[tuple(sorted(labels.items())), name] = int(sample.value)
                elif name == PER_POSITION:
                    positions[engine][int(position)] = int(sample.value)
                elif name == _STARTED:
                    started = sample.value
                elif name.startswith("ascend_spec:"):
                    if name == PLUGIN:
                        settings["plugin"] = ", ".join(labels[each] for each in _INFO)
                    _read_state(states, name, labels, sample.value)
                elif name == REQUESTS:
                    requests[engine] += int(sample.value)
                elif name in NAMES:
                    values[engine][name] = int(sample.value)
                elif name == f"{DRAFTS}_created":
                    created[engine] = sample.value
            except (ValueError, OverflowError, LookupError) as error:
                raise ValueError(f"line {number}: not a Prometheus counter") from error
        for engine in values.keys() | positions.keys():
            _check_complete({*values[engine], *([ACCEPTED] if positions[engine] else [])})
            if model := dict(engine).get("model_name"):
                settings["model"] = shown_model(model)
            if started is not None:
                created.setdefault(engine, started)
        engines = {
            engine: Counts(
                totals.get(DRAFTS, 0),
                totals.get(DRAFT_TOKENS, 0),
                totals.get(ACCEPTED, sum(positions[engine].values())),
                tuple(count for _, count in sorted(positions[engine].items())),
                totals.get(OUTPUT_TOKENS),
                by_traffic[_without_model(engine)],
                looked_up[_without_model(engine), traffic.DRAFTED_METRIC],
                looked_up[_without_model(engine), traffic.ACCEPTED_METRIC],
                requests[engine],
            )
            for engine, totals in values.items()
        }
        speculates = any(DRAFTS in found for found in values.values())
        return cls(engines, created, speculates, settings, dict(states))

    @property
    def plugins(self) -> dict[str, PluginState]:
        """Returns the plugin's state in each engine, by the engine's name."""
        labels = dict.fromkeys([*map(_without_model, self.engines), *self.states])
        return {_name_of(engine): self.states.get(engine, PluginState()) for engine in labels}

    @property
    def has_the_plugin(self) -> dict[str, bool]:
        return {name: bool(state.setup) for name, state in self.plugins.items()}

    @property
    def lacking_the_plugin(self) -> list[str]:
        """Returns the engines without the plugin, if others have it."""
        states = self.has_the_plugin
        return [name for name, has_it in states.items() if not has_it and any(states.values())]

    @property
    def total(self) -> Counts:
        return sum(self.engines.values(), Counts())

    def precedes(self, later: "Snapshot") -> bool:
        """Returns whether both snapshots can be of one process, this one first."""
        return any(
            self.created.get(engine) == later.created.get(engine)
            and later.engines[engine].since(self.engines[engine]) is not None
            for engine in self.engines.keys() & later.engines.keys()
        )

    def since(self, earlier: "Snapshot") -> tuple[dict[str, Counts], bool]:
        """Returns each engine's change, and whether any of them started again from zero."""
        changes, reset = defaultdict[str, Counts](Counts), False
        for engine, counts in self.engines.items():
            change = counts.since(earlier.engines.get(engine, Counts()))
            born = self.created.get(engine)
            if change is None or earlier.created.get(engine, born) != born:
                change, reset = counts, True
            changes[_name_of(engine)] += change
        return changes, reset


NOTHING = Snapshot({}, {}, speculates=False)


def _read_state(
    states: defaultdict[_Labels, PluginState], name: str, labels: dict[str, str], value: float
) -> None:
    own = (*_INFO, *traffic.SETUP, "part", "cause", "shape")
    said = {label: labels.pop(label) for label in own if label in labels}
    state = states[tuple(sorted(labels.items()))]
    if name == _FALLBACK:
        state.fallbacks.append(said["part"])
    elif name == _DIFFERS:
        state.is_another_build = said["cause"] == "other_build"
    elif name in traffic.TIMED_METRICS:
        state.timed[said["shape"], name] = value
    else:
        state.setup |= said


def _name_of(engine: _Labels) -> str:
    # A federating Prometheus adds labels such as `instance`, which tell replicas apart.
    return ", ".join(map(" ".join, _without_model(engine)))


def _without_model(labels: _Labels) -> _Labels:
    """Returns an engine's labels as the plugin's own series have them."""
    return tuple(pair for pair in labels if pair[0] != "model_name")


def _check_complete(found: set[str]) -> None:
    needed = (DRAFTS, DRAFT_TOKENS, ACCEPTED)
    if found & {*needed} and (missing := [name for name in needed if name not in found]):
        raise ValueError(f"the counter {missing[0]}_total is missing. Save all of /metrics")
