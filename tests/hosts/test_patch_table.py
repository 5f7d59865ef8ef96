"""The table of patches, against their modules and the docs."""

import re

from ascend_spec.hosts.patches import PATCHES
from tests.checkpoints import ROOT

FOLDER = ROOT / "ascend_spec/hosts/patches"


def test_each_module_has_one_row_and_the_docs_have_each():
    names = sorted(patch.name for patch in PATCHES)
    assert names == sorted(path.stem for path in FOLDER.glob("[a-z]*.py"))
    documented = re.findall(r"`(\w+)`", (ROOT / "docs/developer/patches.md").read_text())
    assert set(names) - set(documented) == set()


def test_only_a_workers_patch_imports_a_workers_modules():
    of_a_worker = re.compile(
        r"^from (vllm_ascend|vllm\.v1|ascend_spec\.hosts)\.(worker|spec_d)", re.M
    )
    sources = {patch: (FOLDER / f"{patch.name}.py").read_text() for patch in PATCHES}
    importing = {patch.process for patch, source in sources.items() if of_a_worker.search(source)}
    assert importing == {"worker"}
