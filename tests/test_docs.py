"""The manual's links lead somewhere, and its log lines are the plugin's."""

import ast
import re

import pytest

from tests.checkpoints import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


def anchors_in(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_has_its_file_and_heading(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_in(target), f"{path}#{anchor}"


def test_the_log_lines_that_troubleshooting_quotes_exist():
    trees = (ast.parse(path.read_text()) for path in ROOT.glob("ascend_spec/**/*.py"))
    nodes = (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant))
    messages = "\n".join(str(node.value) for node in nodes)
    table = (ROOT / "docs/operator/troubleshooting.md").read_text().partition("## By symptom")[0]
    quoted = re.findall("`(.*?)`", " ".join(re.findall(r"^\| (`.*?`) \|", table, re.M)))
    parts = [
        part for line in quoted for part in re.split(r" \.\.\. |^ascend_spec|because of ", line)
    ]
    assert len(parts) > 20
    assert [part for part in parts if part not in messages] == []
