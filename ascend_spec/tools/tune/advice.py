"""Turns the measured settings into flags. A default stands unless something surely beats it."""

import itertools
import json
import shlex
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ascend_spec.options import KEY
from ascend_spec.tools.acceptance.render import unmeasured_note, with_interval
from ascend_spec.tools.secrecy import HIDDEN, Secrets
from ascend_spec.tools.tune.results import ARGMAX, Results, Row

# What `tune` chooses. Of each config, the rest is the user's.
TUNED_OPTIONS = ("verification", "draft_len_schedule")
TUNED_SPECULATION = ("draft_sample_method", "num_speculative_tokens_per_batch_size")
Option = TypeVar("Option")


@dataclass
class Advice:
    flags: str | None = None
    reasons: list[str] = field(default_factory=list)

    def recommend(
        self, speculative: dict[str, Any], additional: dict[str, Any], options: dict[str, Any]
    ) -> None:
        additional = without(additional, (KEY,)) | ({KEY: options} if options else {})
        configs = {"--speculative-config": speculative, "--additional-config": additional}
        self.flags = " ".join(
            f"{flag} {shlex.quote(json.dumps(Secrets().shown(config, '')))}"
            for flag, config in configs.items()
            if config
        )
        if HIDDEN in self.flags:
            self.reasons.append(f"In the flags, put your own values in the place of {HIDDEN}.")


def without(config: dict[str, Any] | None, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name, value in (config or {}).items() if name not in names}


def advise(results: Results, speculative: dict[str, Any], additional: dict[str, Any]) -> Advice:
    advice, tables = Advice(), {}
    for concurrency in results.turns:
        if len(rows := results.ranked(concurrency)) == len(results.tried):
            tables[concurrency] = rows
        else:
            advice.reasons.append(
                f"At concurrency {concurrency}, only {len(rows)} of {len(results.tried)} settings "
                "got two turns, so nothing is recommended for it. Raise --seconds to about "
                f"{results.seconds_needed:.0f}."
            )
    if not tables:
        return advice
    given, given_passes = max(setting.shape for setting in results.tried)
    drafts = _best_drafts(
        [_with_passes(rows, given_passes) for rows in tables.values()], advice.reasons
    )
    passes = _best_passes(list(tables.values()), given_passes, advice.reasons)
    # Fewer passes were measured under the default kind of draft alone.
    by_length = {
        concurrency: [
            row
            for row in _with_passes(rows, passes)
            if row.setting.drafts == drafts
            or not row.setting.length
            or (row.setting.lookups and passes < given_passes)
        ]
        for concurrency, rows in tables.items()
    }
    lengths = _best_lengths(by_length, given, advice.reasons)
    for concurrency, speedup in results.speedups().items():
        advice.reasons.append(
            f"At concurrency {concurrency}, the fastest setting has {with_interval(speedup, 2)} "
            "times the speed of no speculation." + (" It does not pay." if speedup.high < 1 else "")
        )
    speedups = results.speedups()
    if losing := [size for size in lengths if size in speedups and speedups[size].high < 1]:
        # K=0 in a schedule still runs the drafter, so it cannot make up for that.
        sizes = ", ".join(map(str, losing))
        advice.reasons.append(
            f"At concurrency {sizes}, a server without speculation is the fastest."
        )
        if len(losing) == len(lengths):
            return advice
    if not (num_spec_tokens := max(lengths.values())):
        advice.reasons.append("No length is surely faster than K=0: serve without speculation.")
        return advice
    if num_spec_tokens == given:
        advice.reasons.append(f"No K above {num_spec_tokens} was measured. It may be faster still.")

    command = speculative | {"num_speculative_tokens": given}, additional.get(KEY) or {}
    speculative = without(speculative, TUNED_SPECULATION) | {
        "num_speculative_tokens": num_spec_tokens
    }
    options = without(additional.get(KEY), TUNED_OPTIONS)
    if num_spec_tokens > passes:
        options["lookup_drafts"] = num_spec_tokens - passes
    elif options.get("lookup_drafts"):
        del options["lookup_drafts"]
    if drafts in ("block", "coupled"):
        options["verification"] = drafts
    elif drafts == ARGMAX and len({setting.drafts for setting in results.tried}) > 1:
        speculative["draft_sample_method"] = "greedy"
    if len(set(lengths.values())) > 1:
        options["draft_len_schedule"] = schedule_of(lengths)
        if lengths[max(lengths)]:
            advice.reasons.append(unmeasured_note(max(lengths)))
    else:
        advice.reasons.append(f"No concurrency above {max(lengths)} was measured.")
    if (speculative, options) == command:
        advice.reasons.append("No setting is surely faster than the command's own: keep it.")
        return advice
    advice.recommend(speculative, additional, options)
    return advice


def schedule_of(lengths: dict[int, int]) -> dict[str, int]:
    """Returns the value for `draft_len_schedule`, from the length at each batch size, rising."""
    runs = itertools.groupby(lengths, key=lengths.__getitem__)
    return {str(max(run)): length for length, run in runs}


def _with_passes(rows: list[Row], passes: int) -> list[Row]:
    """Returns the rows that one server can mix in a schedule, if its drafter has so many passes."""
    return [row for row in rows if row.setting.shape.passes == min(row.setting.length, passes)]


def _best_drafts(tables: list[list[Row]], reasons: list[str]) -> str:
    """Returns the one kind of draft or rule to recommend, since a server has one rule."""
    bests = [
        {row.setting.drafts: row for row in reversed(rows) if row.setting.length} for rows in tables
    ]
    default = min(bests[0], key=lambda kind: (kind != "standard", kind == ARGMAX))
    if (best := _winner(bests, default)) == default and len(bests[0]) > 1:
        reasons.append("No other kind of draft or rule surely beats the default, so that stands.")
    return best


def _best_passes(tables: list[list[Row]], given: int, reasons: list[str]) -> int:
    """Returns the most passes that the drafter is to make. Drafts past them are looked up."""
    tried = {given, *(row.setting.shape.passes for row in tables[0] if row.setting.lookups)}
    bests = [{passes: _with_passes(rows, passes)[0] for passes in tried} for rows in tables]
    if (best := _winner(bests, given)) == given and len(tried) > 1:
        reasons.append("Looking up drafts in the place of passes is not surely faster.")
    return best


def _winner(bests: list[dict[Option, Row]], default: Option) -> Option:
    """Returns the default, unless another option's best row wins somewhere and loses nowhere."""
    winners = [
        option
        for option in bests[0]
        if any(best[option].surely_beats(best[default]) for best in bests)
        and not any(best[default].surely_beats(best[option]) for best in bests)
    ]
    return max(
        winners or [default],
        key=lambda option: sum(
            best[option].tokens_per_second.value / best[default].tokens_per_second.value
            for best in bests
        ),
    )


def _best_lengths(tables: dict[int, list[Row]], given: int, reasons: list[str]) -> dict[int, int]:
    """Returns the draft length to recommend for each concurrency, in rising order of concurrency.

    The `given` length stands if it is near the best at every concurrency. The lengths differ only
    if no one length is.
    """
    near: dict[int, dict[int, float]] = {}  # The share of the best speed, by length, falling.
    for concurrency, rows in sorted(tables.items()):
        near[concurrency] = {
            row.setting.length: row.tokens_per_second.value / rows[0].tokens_per_second.value
            for row in rows
            if not rows[0].surely_beats(row)
        }
        if len(alike := sorted(near[concurrency])) > 1:
            lengths = ", ".join(map(str, alike))
            reasons.append(f"At concurrency {concurrency}, K={lengths} cannot be told apart.")
    if shared := set.intersection(*map(set, near.values())):
        best = max(shared, key=lambda length: sum(shares[length] for shares in near.values()))
        return dict.fromkeys(near, given if given in shared else best)
    return {concurrency: next(iter(shares)) for concurrency, shares in near.items()}
