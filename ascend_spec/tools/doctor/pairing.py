"""Checks whether a drafter fits its target: by their configs, and by what it predicts."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any

from transformers import AutoTokenizer, PretrainedConfig

from ascend_spec.tools import ToolError, one_line
from ascend_spec.tools.acceptance.causes import CHANCE
from ascend_spec.tools.acceptance.engine import EngineSource
from ascend_spec.tools.acceptance.measure import Measurement
from ascend_spec.tools.acceptance.prompts import Prompt
from ascend_spec.tools.acceptance.report import Report
from ascend_spec.tools.doctor import Finding

_MTP_KEYS = (
    "num_nextn_predict_layers",
    "mtp_num_hidden_layers",
    "num_mtp_layers",
    "num_mtp_modules",
)
_RETRAIN = "Use a head that was trained for this target."


def read_config(model: str) -> dict[str, Any]:
    try:
        config = PretrainedConfig.get_config_dict(model)[0]
    except (OSError, ValueError) as error:
        raise ToolError(f"cannot read the config of {model}: {one_line(error)}") from error
    if not config:
        raise ToolError(f"{model} has no config.json.")
    # Multimodal targets and `speculators` heads nest the language model's part.
    return {**config, **(config.get("text_config") or config.get("transformer_layer_config") or {})}


def check_pairing(model: str, speculative: dict[str, Any]) -> Iterator[Finding]:
    target, method = read_config(model), str(speculative.get("method") or "")
    drafter_name = speculative.get("model")
    if method.endswith("mtp") and not drafter_name:
        if any(target.get(key) for key in _MTP_KEYS):
            yield Finding("ok", "drafter", "the target has an MTP layer")
        else:
            yield Finding(
                "problem", "drafter", "the target has no MTP layer. Choose another method."
            )
        return
    if not drafter_name or drafter_name == "ngram":
        if method in ("", "draft_model", "eagle", "eagle3"):
            yield Finding(
                "problem", "drafter", 'none is named. Add "model" to the speculative config.'
            )
        else:
            yield Finding("ok", "drafter", f"{method} has no model that could mismatch")
        return

    drafter = read_config(drafter_name)
    clues = method or f"{drafter_name} {drafter.get('architectures')}".lower()
    is_head = any(clue in clues for clue in ("eagle", "mtp", "dflash", "dspark"))
    yield _check_vocabulary(target, drafter, is_head)
    yield _check_tokenizer(model, drafter_name)
    yield from _check_context(target, drafter)
    if is_head:
        drafters = drafter.get("target_hidden_size") or drafter.get("hidden_size")
        wanted = target.get("hidden_size")
        if drafters == wanted:
            yield Finding("ok", "hidden size", f"both have {drafters}")
        else:
            yield Finding(
                "problem",
                "hidden size",
                f"the head takes {drafters}, but the target gives {wanted}. {_RETRAIN}",
            )


def _check_vocabulary(target: dict[str, Any], drafter: dict[str, Any], is_head: bool) -> Finding:
    drafters, wanted = drafter.get("vocab_size"), target.get("vocab_size")
    reduced = drafter.get("draft_vocab_size")
    if drafters == wanted:
        return Finding(
            "ok",
            "vocabulary",
            f"both have {drafters} tokens" + (f"; {reduced} can be drafted" if reduced else ""),
        )
    remedy = _RETRAIN if is_head else "Use a draft model from the target's own family."
    return Finding(
        "problem",
        "vocabulary",
        f"the drafter has {drafters} tokens and the target {wanted}. {remedy}",
    )


def _check_context(target: dict[str, Any], drafter: dict[str, Any]) -> Iterator[Finding]:
    drafters, wanted = (config.get("max_position_embeddings") for config in (drafter, target))
    if drafters and wanted and drafters < wanted:
        yield Finding(
            "warning",
            "context",
            f"the drafter has {drafters:,} positions and the target {wanted:,}. Past them few "
            "drafts may be accepted. If they cannot be extended, the start is refused, or 0.35 "
            "shortens the context. --max-model-len settles it.",
        )


def _check_tokenizer(model: str, drafter_name: str) -> Finding:
    wanted, drafters = _token_ids(model), _token_ids(drafter_name)
    if not wanted:
        return Finding(
            "warning", "tokenizer", "the target's could not be loaded, so it is not compared"
        )
    if not drafters:
        return Finding(
            "ok", "tokenizer", "the drafter brings none that loads; the target's is used"
        )
    if different := sorted(
        token for token, token_id in drafters.items() if wanted.get(token) != token_id
    ):
        return Finding(
            "problem",
            "tokenizer",
            f"{len(different)} tokens have other ids in the drafter, such as {different[0]!r}, so "
            "its drafts would be rejected. Use a drafter with the target's tokenizer.",
        )
    return Finding("ok", "tokenizer", "both give every token the same id")


def _token_ids(model: str) -> dict[str, int]:
    try:
        tokenizer = AutoTokenizer.from_pretrained(model, trust_remote_code=False)
    except Exception:  # Each tokenizer library fails in its own way.
        return {}
    # For a folder without tokenizer files, transformers makes one of special tokens alone.
    return {} if len(tokenizer) <= len(tokenizer.all_special_tokens) else tokenizer.get_vocab()


_GREEDY = {"temperature": 0.0, "max_tokens": 24}


def check_predictions(engine_args: Any, prompts: list[Prompt]) -> Finding:
    report = Report(engine_args.model)
    greedy = [replace(prompt, category="", sampling=_GREEDY) for prompt in prompts]
    with closing(EngineSource(engine_args)) as engine:
        Measurement(engine, report, greedy).run(len(greedy), [])
    if not report.counts.drafts:
        return Finding("warning", "predictions", "no draft was made, so none could be judged")
    # Looked-up drafts may rescue a drafter that knows nothing, and must not hide that.
    counts = min(report.counts, report.counts.of_the_drafter, key=lambda c: c.cumulative[0].value)
    rate = counts.cumulative[0]
    found = f"{rate.value:.0%} of {counts.drafts} first drafts were accepted"
    if rate.value >= CHANCE:
        return Finding("ok", "predictions", found)
    return Finding(
        "problem",
        "predictions",
        f"{found}, which is no better than chance. Check that the drafter is for this target, and "
        "that its weights were loaded and quantised as the target's were.",
    )
