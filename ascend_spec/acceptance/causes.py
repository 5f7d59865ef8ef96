"""Infers likely causes of low acceptance from the counts, each with what to run next."""

from collections.abc import Iterator, Mapping, Sequence

from ascend_spec.acceptance.counts import Counts
from ascend_spec.acceptance.report import Report

CHANCE = 0.1  # A drafter whose first draft is accepted less often knows next to nothing.
_WEAK_SHARE = 0.6


def likely_causes(report: Report, others: Sequence[Report] = ()) -> list[str]:
    """Returns the likely causes of low acceptance. Each rests on a difference beyond noise."""
    counts = report.counts
    if not counts.drafts:
        return []
    if counts.per_position and counts.cumulative[0].high < CHANCE:
        return [
            "Almost nothing is accepted. The drafter may be for another model or tokenizer, or its "
            "weights missing or badly quantised. Next: ascend-spec doctor --weights vllm serve ..."
        ]
    return [*_cliff(counts), *_outliers(report), *_temperature(report, others)]


def _cliff(counts: Counts) -> Iterator[str]:
    if len(rates := counts.conditional) > 1 and rates[1].high < 0.4 * rates[0].low:
        yield (
            f"Acceptance falls from {rates[0].value:.2f} to {rates[1].value:.2f} after the first "
            "draft. The drafter may be trained for one step alone, as many MTP layers are; or a "
            "schedule kept most drafts short. Next: ascend-spec tune, which may choose K=1."
        )


def _outliers(report: Report) -> Iterator[str]:
    for name, ours, others in _weak(report.fleet):
        yield (
            f"The replica {name} has a mean length of {ours:.2f}, and the others {others:.2f}. Its "
            "weights, image or device may differ, or the traffic that it gets. Next: ascend-spec "
            "acceptance --url with all replicas, which sends each the same prompts."
        )
    for name, ours, others in _weak(report.categories):
        yield (
            f"The category {name} has a mean length of {ours:.2f}, and the others {others:.2f}. "
            "The drafter may have seen little of such text, or such long contexts. Next: "
            "ascend-spec tune --prompts with that category alone."
        )


def _weak(parts: Mapping[str, Counts]) -> Iterator[tuple[str, float, float]]:
    """Yields each part that gains far fewer tokens a draft than the rest, and both mean lengths."""
    for name, counts in parts.items():
        rest = sum((other for key, other in parts.items() if key != name), Counts())
        ours, others = counts.mean_length, rest.mean_length
        if counts.drafts >= 20 and ours.high - 1 < _WEAK_SHARE * (others.low - 1):
            yield name, ours.value, others.value


def _temperature(report: Report, others: Sequence[Report]) -> Iterator[str]:
    if not report.settings.get("temperature"):
        return
    ours = report.counts.mean_length
    greedy = [run.counts.mean_length for run in others if run.settings.get("temperature") == 0]
    if greedy and ours.high - 1 < 0.7 * (greedy[0].low - 1):
        yield (
            f"The mean length is {greedy[0].value:.2f} at temperature 0, and low only above it. "
            'The drafts may be argmax: with the plugin off, draft_sample_method "greedy", or a '
            "seed. Next: ascend-spec tune --temperature, which compares both kinds."
        )
    elif not greedy and ours.high < 1 + 0.25 * len(report.counts.per_position):
        yield (
            "Acceptance is low, and the temperature may be why. Next: this command with "
            "--temperature 0 --json > greedy.json, and then this one with --compare greedy.json."
        )
