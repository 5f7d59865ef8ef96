"""Runs a back end's trial with faults planted in it, and makes a CPU count as an accelerator.

A plant is `where=fault`. With `kernels=torch`, the torch back end stands in for the slow
interpreter.
"""

import os
import sys
import time
from functools import partial

import torch

from ascend_spec.ops.torch_backend import TorchBackend
from ascend_spec.trial import backends, stages

PASSED = {"failure": None, "value": None, "is_verdict": True}


def out_of_memory(logits):
    raise torch.OutOfMemoryError("NPU out of memory")


def compile_error(logits):
    raise RuntimeError("ub overflow")


def crash(logits):
    print("vector core exception 507035", flush=True)
    os.abort()


def late(seconds, logits):
    time.sleep(seconds)
    return logits


FAULTS = {
    "compile error": compile_error,
    "wrong token": lambda logits: logits.roll(1, dims=1),
    "no memory": out_of_memory,
    "crash": crash,
    "hang": partial(late, 3600),
    "slow": partial(late, 0.03),
    "very slow": partial(late, 0.2),
    "crawling": partial(late, 5),
    "no NaN": lambda logits: logits.nan_to_num(),
}


def with_faults(*plants):
    """Call it in the process that chooses the back end. Only the trial's process has the faults."""
    stages.COMMAND = [sys.executable, "-m", __name__, *plants]
    backends._is_accelerator = lambda device: True
    _plant(dict(plant.split("=") for plant in plants if plant == "kernels=torch"))


def passing():
    """Makes a CPU count as an accelerator on which every trial has passed."""
    backends._is_accelerator = lambda device: True
    backends.outcomes_of = lambda *_: ({"check": PASSED}, None)


def _plant(faults):
    def fail(where, logits):
        return FAULTS[faults[where]](logits) if faults.get(where) in FAULTS else logits

    class Planted:
        def __init__(self, name, inner, places):
            self.name, self._inner, self._places = name, inner, places

        def __getattr__(self, method):
            return getattr(self._inner, method)

        def verify(self, logits, *args, **kwargs):
            for place in self._places:
                logits = fail(place, logits)
            return self._inner.verify(logits, *args, **kwargs)

        def look_up(self, contexts, slots, token_ids, *args):
            return self._inner.look_up(contexts, slots, fail("lookup", token_ids), *args)

    def make_backend(name, device, outcomes, **settings):
        real = stock(name, device, outcomes, **settings)
        if name == "torch":
            return Planted(name, real, ["torch"])
        places = ["triton", "native" if real._native else "not native"]
        places += ["direct launch"] * real._launcher._direct
        return Planted(name, TorchBackend() if faults.get("kernels") else real, places)

    stock, backends.make_backend = backends.make_backend, make_backend
    if seconds := faults.get("each compile"):
        from ascend_spec.ops.triton_backend.launcher import Launcher

        compiled, launch = set(), Launcher.__call__

        def compile_slowly(launcher, kernel, *args):
            time.sleep(0 if kernel.fn in compiled else float(seconds))
            compiled.add(kernel.fn)
            launch(launcher, kernel, *args)

        Launcher.__call__ = compile_slowly


if __name__ == "__main__":
    _plant(dict(plant.split("=") for plant in sys.argv[1:-2]))
    from ascend_spec.trial.child import main

    main()
