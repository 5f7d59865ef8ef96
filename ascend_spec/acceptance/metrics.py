"""The counters in Prometheus text."""

from collections import defaultdict
from dataclasses import dataclass

from prometheus_client.parser import text_string_to_metric_families

from ascend_spec.acceptance.counts import Counts

DRAFTS = "vllm:spec_decode_num_drafts"
DRAFT_TOKENS = "vllm:spec_decode_num_draft_tokens"
ACCEPTED = "vllm:spec_decode_num_accepted_tokens"
PER_POSITION = "vllm:spec_decode_num_accepted_tokens_per_pos"
OUTPUT_TOKENS = "vllm:generation_tokens"
RESET_NOTE = "The counters were reset during the run; what came just before that is missing."

_NAMES = (DRAFTS, DRAFT_TOKENS, ACCEPTED, PER_POSITION, OUTPUT_TOKENS)
_Labels = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Snapshot:
    engines: dict[_Labels, Counts]
    created: dict[_Labels, float]  # It shows a restart even where the counts have caught up.
    speculates: bool

    @classmethod
    def parse(cls, text: str) -> "Snapshot":
        """Lines of other metrics are passed over, so a pasted excerpt will do."""
        values: dict[_Labels, dict[str, int]] = defaultdict(dict)
        positions: dict[_Labels, dict[int, int]] = defaultdict(dict)
        created = {}
        for number, line in enumerate(map(str.strip, text.split("\n")), start=1):
            if not line.startswith(_NAMES):
                continue
            try:
                (sample,) = next(iter(text_string_to_metric_families(line))).samples
                labels = dict(sample.labels)
                position = labels.pop("position", "")
                engine, name = tuple(sorted(labels.items())), sample.name.removesuffix("_total")
                if name == PER_POSITION:
                    positions[engine][int(position)] = int(sample.value)
                elif name in _NAMES:
                    values[engine][name] = int(sample.value)
                elif name == f"{DRAFTS}_created":
                    created[engine] = sample.value
            except (ValueError, OverflowError, IndexError) as error:
                raise ValueError(f"line {number}: not a Prometheus counter") from error
        engines = {
            engine: Counts(
                totals.get(DRAFTS, 0),
                totals.get(DRAFT_TOKENS, 0),
                totals.get(ACCEPTED, sum(positions[engine].values())),
                tuple(count for _, count in sorted(positions[engine].items())),
                totals.get(OUTPUT_TOKENS),
            )
            for engine, totals in values.items()
        }
        return cls(engines, created, any(DRAFTS in totals for totals in values.values()))

    @property
    def total(self) -> Counts:
        return sum(self.engines.values(), Counts())

    def since(self, earlier: "Snapshot") -> tuple[Counts, bool]:
        """The change, summed over engines, and whether any of them started again from zero."""
        total, reset = Counts(), False
        for engine, counts in self.engines.items():
            change = counts.since(earlier.engines.get(engine, Counts()))
            born = self.created.get(engine)
            if change is None or earlier.created.get(engine, born) != born:
                change, reset = counts, True
            total += change
        return total, reset
