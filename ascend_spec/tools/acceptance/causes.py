"""Infers likely causes of low acceptance from the counts, each with what to run next."""

import re
from collections.abc import Iterator, Mapping, Sequence

from ascend_spec.tools.acceptance.counts import Counts
from ascend_spec.tools.acceptance.report import Report

CHANCE = 0.1  # A drafter whose first draft is accepted less often knows next to nothing.
_WEAK_SHARE = 0.6
_OFTEN = (
    0.3  # Where the last draft is accepted so often, lookup adds a tenth to the length or more.
)
_LOOKUPS, _MOST_DRAFTS = 4, 15  # The attention operator takes no more drafts.
_IF_ARGMAX = 'Check that the gauge ascend_spec:sampled_drafts is 1, which "greedy" drafts rule out.'
_BY_KIND = {
    "greedy": "Their prompts may be unlike what the drafter was trained on.",
    "sampled": f"Their temperature may be high. {_IF_ARGMAX}",
    "seeded": f"A seed gets `coupled` drafts, which gain less at a high temperature. {_IF_ARGMAX}",
}


def likely_causes(report: Report, others: Sequence[Report] = ()) -> list[str]:
    """Returns the likely causes of low acceptance. Each rests on a difference beyond noise."""
    counts, verified = report.counts, report.counts.verified
    if not counts.drafts:
        return []
    by_grammar = list(_grammar(counts))
    if _is_at_chance(verified.of_the_drafter) and not by_grammar:
        return [
            "Almost nothing is accepted. The drafter may be for another model or tokenizer, or its "
            "weights missing or badly quantised. Next: ascend-spec doctor --weights vllm serve ..."
        ]
    if verified.drafts < counts.drafts / 2 and by_grammar:  # The other shapes are then its doing.
        return by_grammar
    shapes = *_cliff(counts), *_outliers(report), *_temperature(report, others)
    return [*by_grammar, *_weak_traffic(counts), *shapes]


def room_for_lookup(report: Report) -> list[str]:
    """Returns a hint if steps often accept all of their drafts, and none are looked up."""
    counts, length = report.counts, len(report.counts.per_position)
    has_no_model = re.search('"(ngram|suffix)', str(report.settings.get("speculative_config")))
    if counts.looked_up or has_no_model or not 0 < length <= _MOST_DRAFTS - _LOOKUPS:
        return []
    if (last := counts.cumulative[-1]).low < _OFTEN:
        return []
    return [
        f"The last draft is accepted in {last.value:.0%} of the steps. If replies copy from their "
        f"context, further drafts can be looked up there, with no pass of the drafter. Next: "
        f'"num_speculative_tokens": {length + _LOOKUPS} with the option "lookup_drafts": '
        f"{_LOOKUPS}, or ascend-spec tune with that K."
    ]


def _is_at_chance(counts: Counts) -> bool:
    return any(rate.value < CHANCE and rate.high < 4 * CHANCE for rate in counts.cumulative[:1])


def _grammar(counts: Counts) -> Iterator[str]:
    """Names a grammar that cuts drafts, or under which few are accepted."""
    cut, ours = counts.drafts - counts.verified.drafts, counts.by_kind.get("grammar")
    # Only a grammar leaves a draft with no token, but a schedule or ngram makes short ones.
    if cut > counts.drafts / 4 and (counts.traffic or counts.draft_tokens < counts.drafts):
        yield (
            f"About {cut / counts.drafts:.0%} of the drafts were cut before they were verified, as "
            "by a grammar or a forced tool call. That is no fault of the drafter: the others have "
            f"a mean length of {counts.verified.mean_length.value:.2f}."
        )
    elif ours and (
        any(name == "grammar" for name, *_ in _weak(counts.by_kind))
        or (ours.drafts > 0.9 * counts.drafts and _is_at_chance(ours))
    ):
        yield (
            f"Requests with a grammar have a mean length of {ours.mean_length.value:.2f}. The "
            "drafter does not see the grammar, and a strict one forbids most of its drafts. Next: "
            "ascend-spec acceptance --url, which sends requests without one."
        )


def _weak_traffic(counts: Counts) -> Iterator[str]:
    for name, ours, others in _weak(counts.by_kind):
        if name in _BY_KIND:
            lengths = f"a mean length of {ours:.2f}, and the others {others:.2f}"
            yield f"The {name} requests have {lengths}. {_BY_KIND[name]}"
    contexts = counts.by_context
    if weak := [found for found in _weak(contexts) if found[0] != next(iter(contexts))]:
        name, ours, others = weak[0]
        yield (
            f"Contexts of {name} tokens have a mean length of {ours:.2f}, and the others "
            f"{others:.2f}. The drafter may be trained on shorter ones. On vllm-ascend 0.24 to "
            '0.30, "draft_window_size" in --additional-config shows an EAGLE3, DFlash or DSpark '
            "drafter only the last tokens. It is not for MTP, nor for DeepSeek-V4's DSpark."
        )


def _cliff(counts: Counts) -> Iterator[str]:
    rates = counts.conditional
    if not counts.looked_up and len(rates) > 1 and rates[1].high < 0.4 * rates[0].low:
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
    total = sum(parts.values(), Counts())
    for name, counts in parts.items():
        rest = total - counts
        ours, others = counts.one_of(len(parts)).mean_length, rest.mean_length
        if counts.drafts >= 20 and ours.high - 1 < _WEAK_SHARE * (others.low - 1):
            yield name, ours.value, others.value


def _temperature(report: Report, others: Sequence[Report]) -> Iterator[str]:
    if not report.settings.get("temperature"):
        return
    ours = report.counts.mean_length
    own_share = 1 - report.counts.looked_up / max(report.counts.draft_tokens, 1)
    greedy = [run.counts.mean_length for run in others if run.settings.get("temperature") == 0]
    if greedy and ours.high - 1 < 0.7 * (greedy[0].low - 1):
        yield (
            f"The mean length is {greedy[0].value:.2f} at temperature 0, and low only above it. "
            'The drafts may be argmax: with the plugin off, or draft_sample_method "greedy". '
            "Next: ascend-spec tune --temperature, which compares both kinds."
        )
    elif not greedy and ours.high < 1 + 0.25 * len(report.counts.per_position) * own_share:
        yield (
            "Acceptance is low, and the temperature may be why. Next: this command with "
            "--temperature 0 --json > greedy.json, and then this one with --compare greedy.json."
        )
