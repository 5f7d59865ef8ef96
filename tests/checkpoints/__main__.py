"""Trains the named families, or those that CI needs, and prints each one's folder."""

import sys
import tempfile
from importlib import import_module
from pathlib import Path

import torch
from filelock import FileLock

from tests.checkpoints import FAMILIES, folder_of

torch.set_num_threads(1)  # The models are too small to gain from more.
for family in sys.argv[1:] or FAMILIES:
    folder = folder_of(family)
    folder.parent.mkdir(exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            # Renamed only when whole, so that an interrupted run leaves no half-made cache.
            staging = Path(tempfile.mkdtemp(dir=folder.parent))
            torch.manual_seed(0)
            import_module(f"tests.checkpoints.{family}").train_all(staging)
            staging.rename(folder)
    print(folder)
