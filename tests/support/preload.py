"""Imports the host once, in the process that engines fork from, and spares them idle work."""

import gc
import importlib

HOST = [
    "vllm.entrypoints.llm",
    "vllm.entrypoints.cli.serve",
    "vllm_ascend.patch.platform",  # As in a server, ahead of the models that it patches.
    "vllm_ascend.worker.worker",
]

# A pass of the collector over these imports takes a second, and each engine would make several.
gc.disable()
for name in HOST:
    importlib.import_module(name)
gc.freeze()
gc.enable()
gc.unfreeze = lambda: None
