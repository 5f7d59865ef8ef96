"""Ties the table of tested features to the suite, where the mark `runs` names a test's own."""

import re

import pytest

runs = pytest.mark.runs
STARTED = set()  # In the engines since the last `take_started`, by their start-up summaries.


def note_the_start(log):
    for listed in re.findall(r"  tested without an NPU: (.*)|  untried: (.*)\. Check", log):
        STARTED.update("".join(listed).split(", "))


def take_started():
    started = set(STARTED)
    STARTED.clear()
    return started


def marked_on(item):
    return {feature for mark in item.iter_markers("runs") for feature in mark.args}
