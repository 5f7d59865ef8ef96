"""Builds and installs the package as an operator would."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest
from packaging.version import Version

from tests.checkpoints import ROOT

pytestmark = pytest.mark.slow  # They download.


def git(folder, *words, at=1_800_000_000):
    env = os.environ | {"GIT_COMMITTER_DATE": f"{at} +0000"}
    user = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    subprocess.run(["git", *user, *words], cwd=folder, env=env, check=True)


def wheel_of(source):
    """Builds a source package, and from that the wheel."""
    out = source.with_name("dist")
    shutil.rmtree(out, ignore_errors=True)
    uv = [sys.executable, "-m", "uv", "--quiet"]
    subprocess.run([*uv, "build", "--out-dir", out, source], check=True)
    (wheel,) = out.glob("*.whl")
    return Version(wheel.name.split("-")[1]), zipfile.ZipFile(wheel).namelist()


@pytest.fixture
def source(tmp_path):
    """The checkout's files, without their history."""
    for name in ("ascend_spec", "ops", "scripts"):
        skipped = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / name, tmp_path / "source" / name, symlinks=True, ignore=skipped)
    for name in (
        "pyproject.toml",
        "README.md",
        ".git_archival.txt",
        ".gitattributes",
        ".gitignore",
    ):
        shutil.copy(ROOT / name, tmp_path / "source")
    return tmp_path / "source"


def test_a_wheel_holds_every_module_and_replaces_the_first_release(source):
    version, names = wheel_of(source)
    modules = {str(path.relative_to(ROOT)) for path in ROOT.glob("ascend_spec/**/*.py")}
    modules |= {f"ascend_spec/{path.relative_to(ROOT)}" for path in ROOT.glob("ops/**/*.py")}
    assert {name for name in names if name.endswith(".py")} == modules
    assert "ascend_spec/tools/acceptance/prompts.jsonl" in names
    assert version > Version("0.1.0")


@pytest.mark.extended
def test_each_commit_builds_a_higher_version_however_it_is_fetched(source, tmp_path):
    git(source, "init", "--quiet")
    git(source, "add", ".")
    versions = [Version("0.2")]
    for second in (0, 0, -60, 1):  # The same second, and a clock that is behind.
        git(source, "commit", "--quiet", "--allow-empty", "-m", "A", at=1_800_000_000 + second)
        versions.append(wheel_of(source)[0])
        assert Version(versions[-1].public) > Version(versions[-2].public)
    git(tmp_path, "clone", "--quiet", "--depth=1", source.as_uri(), "shallow")
    git(source, "archive", "--output", tmp_path / "archive.tar", "HEAD")
    shutil.unpack_archive(tmp_path / "archive.tar", tmp_path / "archive")
    assert {wheel_of(tmp_path / name)[0] for name in ("shallow", "archive")} == {versions[-1]}
