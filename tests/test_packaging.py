"""The offline install of the docs, for the platform and the Python of the host's images."""

import re
import subprocess
import sys

import pytest

from tests.checkpoints import ROOT

IMAGE = ["--platform", "manylinux2014_aarch64", "--python-version", "3.12"]


@pytest.mark.extended  # It downloads.
def test_the_downloaded_wheels_install_in_the_hosts_image(tmp_path):
    page = (ROOT / "docs/deploy.md").read_text().replace("\\\n", "")
    download = re.search(r"^pip (download .*)", page, re.M)[1].split()
    pip = [sys.executable, "-m", "pip"]
    subprocess.run([*pip, *download], cwd=tmp_path, check=True)
    offline = ["--no-index", "--find-links", "dist", "--only-binary=:all:", "--target", "site"]
    install = [*pip, "install", *IMAGE, *offline, "tree-sitter", "tree-sitter-bash"]
    subprocess.run(install, cwd=tmp_path, check=True)
    assert [*(tmp_path / "site").rglob("*aarch64*.so")]
