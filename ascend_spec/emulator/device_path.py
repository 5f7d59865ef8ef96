"""Makes a server do what it would on an NPU, while `ASCEND_SPEC_DEVICE_PATH` is 1.

The plugin takes a CPU for a CPU, and skips its trial and its kernels there. These edits tell it
otherwise, and hold its operators to the device's rules. Each reads its variable when it runs.
"""

import functools
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from ascend_spec.emulator import strictness
from ascend_spec.emulator.modules import ImportEdits

SWITCH = "ASCEND_SPEC_DEVICE_PATH"
FAILING_KERNELS = "ASCEND_SPEC_FAILING_KERNELS"

edits = ImportEdits()


def is_on() -> bool:
    return os.environ.get(SWITCH) == "1"


@edits.after("ascend_spec.trial.backends")
def _with_a_trial(module: Any) -> None:
    if not hasattr(module, "first_difference"):  # A script's import of it is what loads torch.
        return
    is_accelerator = module._is_accelerator
    module._is_accelerator = lambda device: is_on() or is_accelerator(device)
    module.first_difference = _within(strictness.as_on_the_device, module.first_difference)
    module._reference_tokens = _within(strictness.as_on_the_cpu, module._reference_tokens)


@edits.after("vllm_ascend.worker.worker")
def _with_strict_steps(module: Any) -> None:
    worker = module.NPUWorker
    for name in (
        "execute_model",
        "sample_tokens",
        "execute_dummy_batch",
        "compile_or_warm_up_model",
    ):
        setattr(worker, name, _within(strictness.as_on_the_device, getattr(worker, name)))


@edits.after("ascend_spec.ops.triton_backend.launcher")
def _with_kernels_that_can_fail(module: Any) -> None:
    launch = module.Launcher.__call__

    def launch_or_fail(*args: Any) -> None:
        if os.environ.get(FAILING_KERNELS) == "1":
            raise RuntimeError(f"the kernel did not compile, as {FAILING_KERNELS} is 1")
        launch(*args)

    module.Launcher.__call__ = launch_or_fail


def _within(
    context: Callable[[], AbstractContextManager[Any]], function: Callable[..., Any]
) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not is_on():
            return function(*args, **kwargs)
        with context():
            return function(*args, **kwargs)

    return call
