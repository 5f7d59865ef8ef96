"""Parses the counters in Prometheus text."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from prometheus_client.parser import text_string_to_metric_families

from ascend_spec.policy import traffic
from ascend_spec.tools.acceptance.counts import Counts, Drafts

DRAFTS = "vllm:spec_decode_num_drafts"
DRAFT_TOKENS = "vllm:spec_decode_num_draft_tokens"
ACCEPTED = "vllm:spec_decode_num_accepted_tokens"
PER_POSITION = "vllm:spec_decode_num_accepted_tokens_per_pos"
OUTPUT_TOKENS = "vllm:generation_tokens"
PLUGIN = "ascend_spec:info"
RESET_NOTE = "The counters were reset during the run; what came just before that is missing."

_STARTED = "process_start_time_seconds"
_BY_TRAFFIC = f"{traffic.METRIC}_total"
_BY_SOURCE = traffic.DRAFTED_METRIC, traffic.ACCEPTED_METRIC
NAMES: tuple[str, ...] = DRAFTS, DRAFT_TOKENS, ACCEPTED, PER_POSITION, OUTPUT_TOKENS, _STARTED
NAMES += PLUGIN, _BY_TRAFFIC, *(f"{name}_total" for name in _BY_SOURCE)
_Labels = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Snapshot:
    engines: dict[_Labels, Counts]
    created: dict[_Labels, float]  # It shows a restart even where the counts have caught up.
    speculates: bool
    settings: dict[str, str] = field(default_factory=dict)  # The model, and the plugin's state.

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
        looked_up = Counter[tuple[_Labels, str]]()
        created, settings, started = {}, {}, None
        for number, line in lines:
            if not line.startswith(NAMES):
                continue
            try:
                (sample,) = next(iter(text_string_to_metric_families(line))).samples
                labels = dict(sample.labels)
                position = labels.pop("position", "")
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
                elif name == PLUGIN:
                    settings["plugin"] = "{version}, {rule}, {backend}".format_map(labels)
                elif name in NAMES:
                    values[engine][name] = int(sample.value)
                elif name == f"{DRAFTS}_created":
                    created[engine] = sample.value
            except (ValueError, OverflowError, LookupError) as error:
                raise ValueError(f"line {number}: not a Prometheus counter") from error
        for engine in values.keys() | positions.keys():
            _check_complete({*values[engine], *([ACCEPTED] if positions[engine] else [])})
            if model := dict(engine).get("model_name"):
                settings["model"] = model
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
                *(looked_up[_without_model(engine), name] for name in _BY_SOURCE),
            )
            for engine, totals in values.items()
        }
        return cls(engines, created, any(DRAFTS in found for found in values.values()), settings)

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
            # A federating Prometheus adds labels such as `instance`, which tell replicas apart.
            changes[", ".join(map(" ".join, _without_model(engine)))] += change
        return changes, reset


NOTHING = Snapshot({}, {}, speculates=False)


def _without_model(labels: _Labels) -> _Labels:
    """Returns an engine's labels as the plugin's own series have them."""
    return tuple(pair for pair in labels if pair[0] != "model_name")


def _check_complete(found: set[str]) -> None:
    needed = (DRAFTS, DRAFT_TOKENS, ACCEPTED)
    if found & {*needed} and (missing := [name for name in needed if name not in found]):
        raise ValueError(f"the counter {missing[0]}_total is missing. Save all of /metrics")
