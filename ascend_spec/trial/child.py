"""Runs the stages of a back end's trial, in the process that `stages.py` starts."""

import faulthandler
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from importlib import import_module
from multiprocessing.connection import Connection
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from ascend_spec.trial import contests
from ascend_spec.trial.backends import first_difference, make_backend
from ascend_spec.trial.results import Outcome, Outcomes, Stage
from ascend_spec.trial.stages import TrialSpec, describe, time_limit
from ascend_spec.trial.warmup import Call, Calls

_FEW_PROGRAMS = 2  # With so few, each takes several turns of its loop, as in a large batch.


class WrongTokens(Exception):
    pass


class Trial:
    def __init__(self, backend: str, spec: TrialSpec, progress: Callable[..., None]) -> None:
        self._name, self._spec, self._progress = backend, spec, progress
        if spec.device.index is not None:
            torch.get_device_module(spec.device).set_device(spec.device)
        self._calls, self._on_cpu = (
            Calls(spec.vocab, spec.dtype, on, spec.has_nan, spec.warmup)
            for on in (spec.device, torch.device("cpu"))
        )

    def run(self, stage: Stage, earlier: Outcomes) -> Any:
        """Returns what the stage has found, or raises if it fails."""
        make = partial(make_backend, self._name, self._spec.device, earlier)
        if stage == "native":
            return contests.native_wins(make, self._spec, self._calls.jobs(), self._progress)
        if stage == "host":
            return contests.time_ratios(make(), self._spec, self._progress)
        if stage == "lookup":
            on_device, on_cpu = self._calls.lookup(), self._on_cpu.lookup()
        else:
            on_device = self._calls.check(partial(_captured, self._spec.device))
            on_cpu = self._on_cpu.check()
        calls = {name: partial(self._with_progress, call) for name, call in on_device.items()}
        backends = [make(direct_launch=True) if stage == "direct launch" else make()]
        if self._name == "triton" and stage != "check":
            backends *= 2  # A binary's first launch is Triton's, and only later ones are direct.
        if self._name == "triton" and stage != "direct launch":
            backends.append(make(programs=_FEW_PROGRAMS))
        with _before_each_launch(self._progress) if self._name == "triton" else nullcontext():
            for backend in backends:
                if difference := first_difference(backend, calls, on_cpu):
                    raise WrongTokens(difference)
        return None

    def _with_progress(self, call: Call, backend: Any) -> Tensor:
        self._progress()
        return call(backend)


def _before_each_launch(progress: Callable[[], None]) -> AbstractContextManager[object]:
    """Reports each launch, since one call can compile many kernels, for minutes in all."""
    from ascend_spec.ops.triton_backend.launcher import Launcher

    launch = Launcher.__call__

    def reported(*args: Any) -> None:
        progress()
        launch(*args)

    return patch.object(Launcher, "__call__", reported)


def _captured(device: torch.device, work: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """Captures `work` in a graph, and returns a function that replays it and gives its result."""
    module: Any = torch.cuda if device.type == "cuda" else import_module("torch_npu").npu
    graph = module.CUDAGraph() if device.type == "cuda" else module.NPUGraph()
    work()  # A capture can neither compile nor upload.
    with module.graph(graph):
        result = work()

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay


def serve(pipe: Connection) -> None:
    """Answers each question from the pipe, until it is closed."""

    def progress(new_limit: float | None = None) -> None:
        # Ends this process if it hangs after the one that would end it has gone.
        faulthandler.dump_traceback_later(10 * time_limit(), exit=True)
        pipe.send(new_limit)

    trial = None
    while True:
        first, second = pipe.recv()
        progress()
        outcome = Outcome(failure=None, value=None, is_verdict=True)
        try:
            if trial is None:
                trial = Trial(first, second, progress)
            else:
                outcome["value"] = trial.run(first, second)
        except Exception as error:  # A compiler or a device can fail in any way.
            outcome["failure"] = describe(error)
            outcome["is_verdict"] = isinstance(error, WrongTokens)
        pipe.send(outcome)


def main() -> None:
    device_type, descriptor = sys.argv[-2:]
    if device_type == "npu":
        # The first question names the device, which torch knows only after this import: the host's
        # guide turns torch's autoload off. The mode is a worker's.
        import_module("torch_npu").npu.set_compile_mode(jit_compile=False)
    with torch.inference_mode():
        serve(Connection(int(descriptor)))


if __name__ == "__main__":
    main()
