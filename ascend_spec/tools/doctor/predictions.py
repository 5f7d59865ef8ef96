"""Checks whether a drafter, with its weights, predicts its target at all."""

from contextlib import closing
from dataclasses import replace
from typing import Any

from ascend_spec.tools.acceptance.causes import CHANCE
from ascend_spec.tools.acceptance.engine import EngineSource
from ascend_spec.tools.acceptance.measure import Measurement
from ascend_spec.tools.acceptance.prompts import Prompt
from ascend_spec.tools.acceptance.report import Report
from ascend_spec.tools.doctor import Finding

_GREEDY = {"temperature": 0.0, "max_tokens": 24}


def check_predictions(engine_args: Any, prompts: list[Prompt]) -> Finding:
    report = Report(engine_args.model)
    greedy = [replace(prompt, category="", sampling=_GREEDY) for prompt in prompts]
    with closing(EngineSource(engine_args)) as engine:
        Measurement(engine, report, greedy).run(len(greedy), [])
    if not report.counts.drafts:
        return Finding("warning", "predictions", "no draft was made, so none could be judged")
    rate = report.counts.cumulative[0]
    found = f"{rate.value:.0%} of {report.counts.drafts} first drafts were accepted"
    if rate.value >= CHANCE:
        return Finding("ok", "predictions", found)
    return Finding(
        "problem",
        "predictions",
        f"{found}, which is no better than chance. Check that the drafter is for this target, and "
        "that its weights were loaded and quantised as the target's were.",
    )
