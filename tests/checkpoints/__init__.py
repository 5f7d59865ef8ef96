"""Tiny trained checkpoints that share one vocabulary: a token is an ASCII code.

A family is trained on first use, or by `python -m tests.checkpoints [FAMILY...]`. Random heads
would accept nothing, and prove nothing.
"""

import hashlib
import subprocess
import sys
from pathlib import Path

VOCAB = 128
EOS = 0
LETTERS = "abcdefghijklmnop"
POISON = "~"  # Its embedding is NaN in `poisoned`, and in the targets of the other families.
FAMILIES = ("dense", "deepseek", "qwen3_5", "block", "v4")
NOT_IN_CI = ("qwen4", "minimax_m3", "glm5_next", "v41", "windowed")
# What else a family is built from.
BUILT_FROM = {
    "block": ("dense", "deepseek"),
    "v4": ("deepseek",),
    "qwen4": ("deepseek", "publishing", "qwen3_5"),
    "minimax_m3": ("deepseek", "publishing"),
    "glm5_next": ("deepseek", "publishing"),
    "windowed": ("publishing",),
    "v41": ("deepseek", "v4"),
}
ROOT = Path(__file__).parents[2]


def folder_of(family):
    names = (family, *BUILT_FROM.get(family, ()), "heads", "language", "training")
    sources = (Path(__file__).with_name(f"{name}.py") for name in names)
    recipe = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]
    return ROOT / ".cache" / f"{family}-{recipe}"


def checkpoint(name):
    family = next((family for family in NOT_IN_CI + FAMILIES if name.startswith(family)), "dense")
    if not (folder := folder_of(family)).exists():
        subprocess.run([sys.executable, "-m", __name__, family], cwd=ROOT, check=True)
    return str(folder / name)


def encode(text):
    return list(text.encode("ascii"))
