"""Ties the table of tested features to the suite, where the mark `runs` names a test's own."""

import re

import pytest

runs = pytest.mark.runs
MARKED = set()  # By the collected tests that do not skip this release, selected or not.
STARTED = set()  # In the engines of this process so far, by their start-up summaries.


def note_the_start(log):
    for listed in re.findall(r"  tested without an NPU: (.*)|  untried: (.*)\. Check", log):
        STARTED.update("".join(listed).split(", "))


def marked_on(item):
    return {feature for mark in item.iter_markers("runs") for feature in mark.args}
