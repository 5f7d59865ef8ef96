"""From the measured settings to flags. A default stands unless something surely beats it."""

import itertools
import json
import shlex
from dataclasses import dataclass, field
from typing import Any

from ascend_spec.acceptance.render import unmeasured_note
from ascend_spec.options import KEY
from ascend_spec.tune.results import ARGMAX, Results, Row

# What `tune` chooses. Of each config, the rest is the user's.
TUNED_OPTIONS = ("verification", "draft_len_schedule")
TUNED_SPECULATION = ("draft_sample_method", "num_speculative_tokens_per_batch_size")


@dataclass
class Advice:
    flags: str | None = None
    reasons: list[str] = field(default_factory=list)


def without(config: dict[str, Any] | None, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name, value in (config or {}).items() if name not in names}


def advise(results: Results, speculative: dict[str, Any], additional: dict[str, Any]) -> Advice:
    advice, tables = Advice(), {}
    for concurrency in results.steps:
        if len(rows := results.ranked(concurrency)) == len(results.tried):
            tables[concurrency] = rows
        else:
            advice.reasons.append(
                f"At concurrency {concurrency}, only {len(rows)} of {len(results.tried)} settings "
                "got enough steps, so nothing is recommended for it. Raise --seconds."
            )
    if not tables:
        return advice
    drafts = _best_drafts(list(tables.values()), advice.reasons)
    lengths = {
        concurrency: _best_length(rows, drafts, advice.reasons)
        for concurrency, rows in sorted(tables.items())
    }
    if not (longest := max(lengths.values())):
        advice.reasons.append(
            "No drafts are fastest at each concurrency: serve without speculation."
        )
        return advice
    if longest == max(setting.length for setting in results.tried):
        advice.reasons.append(f"No K above {longest} was measured. It may be faster still.")

    speculative = without(speculative, TUNED_SPECULATION) | {"num_speculative_tokens": longest}
    options = without(additional.get(KEY), TUNED_OPTIONS)
    if drafts in ("block", "coupled"):
        options["verification"] = drafts
    elif drafts == ARGMAX and len({setting.drafts for setting in results.tried}) > 1:
        speculative["draft_sample_method"] = "greedy"
    if len(set(lengths.values())) > 1:
        runs = itertools.groupby(lengths, key=lengths.__getitem__)
        options["draft_len_schedule"] = {str(max(run)): length for length, run in runs}
        advice.reasons += [unmeasured_note(max(lengths))] * (lengths[max(lengths)] > 0)
    else:
        advice.reasons.append(f"No concurrency above {max(lengths)} was measured.")
    additional = without(additional, (KEY,)) | ({KEY: options} if options else {})
    configs = {"--speculative-config": speculative, "--additional-config": additional}
    advice.flags = " ".join(
        f"{flag} {shlex.quote(json.dumps(config))}" for flag, config in configs.items() if config
    )
    return advice


def _best_drafts(tables: list[list[Row]], reasons: list[str]) -> str:
    """A server has one rule. Another than the default must win somewhere, and lose nowhere."""
    bests = [
        {row.setting.drafts: row for row in reversed(rows) if row.setting.length} for rows in tables
    ]
    kinds = sorted(bests[0], key=lambda kind: (kind != "standard", kind == ARGMAX))
    default, *others = kinds
    winners = [
        kind
        for kind in others
        if any(best[kind].surely_beats(best[default]) for best in bests)
        and not any(best[default].surely_beats(best[kind]) for best in bests)
    ]
    if others and not winners:
        reasons.append("No other kind of draft or rule surely beats the default, so that stands.")
    return max(
        winners or [default],
        key=lambda kind: sum(
            b[kind].tokens_per_second.value / b[default].tokens_per_second.value for b in bests
        ),
    )


def _best_length(rows: list[Row], drafts: str, reasons: list[str]) -> int:
    best, *others = (row for row in rows if row.setting.drafts == drafts or not row.setting.length)
    if alike := sorted(row.setting.length for row in others if not best.surely_beats(row)):
        reasons.append(
            f"At concurrency {best.concurrency}, K={best.setting.length} cannot be told apart from "
            f"K={', '.join(map(str, alike))}."
        )
    return best.setting.length
