"""Tiny trained checkpoints that share one vocabulary: a token is an ASCII code.

`python -m tests.checkpoints` trains them. Random heads would accept nothing, and prove nothing.
"""

import hashlib
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

VOCAB = 128
EOS = 0
LETTERS = "abcdefghijklmnop"
POISON = "~"  # Its embedding in the `poisoned` checkpoint is NaN.

_SOURCES = sorted(Path(__file__).parent.glob("*.py"))
_RECIPE = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).hexdigest()[:12]
ROOT = Path(__file__).parents[2]
FOLDER = ROOT / ".cache" / f"checkpoints-{_RECIPE}"


def checkpoint(name):
    FOLDER.parent.mkdir(exist_ok=True)
    with FileLock(FOLDER.with_suffix(".lock")):
        if not FOLDER.exists():
            subprocess.run([sys.executable, "-m", __name__], cwd=ROOT, check=True)
    return str(FOLDER / name)


def encode(text):
    return list(text.encode("ascii"))
