"""Checks the versions, the device, the hooks and the back end."""

import os
from collections.abc import Iterator
from importlib import import_module
from importlib.metadata import entry_points
from importlib.util import find_spec
from typing import Any

from ascend_spec import emulator
from ascend_spec.build import VERSION
from ascend_spec.hosts.attach.host_check import check_host
from ascend_spec.hosts.releases import adapter_name, development_builds, installed
from ascend_spec.options import KEY, OFF_SWITCH, CannotServe, ConfigError, Options, switched_off
from ascend_spec.tools import one_line
from ascend_spec.tools.doctor import Finding

_PACKAGES = ("ascend-spec", "vllm-ascend", "vllm", "torch", "torch-npu", "triton-ascend", "triton")


def check_versions() -> Finding:
    try:
        adapter_name()
    except CannotServe as error:
        outcome = "Until then a server runs as the stock host, or stops if it has our options."
        return Finding("problem", "versions", f"ascend-spec {VERSION} {error.cause}. {outcome}")
    found = [f"{name} {release}" for name in _PACKAGES if (release := installed(name))]
    if development_builds():
        return Finding("warning", "versions", f"{', '.join(found)}; a development build is untried")
    return Finding("ok", "versions", ", ".join(found))


def check_activation(additional: dict[str, Any]) -> Iterator[Finding]:
    allowed = os.environ.get("VLLM_PLUGINS")
    if KEY not in entry_points(group="vllm.general_plugins").names:
        yield Finding("problem", "plugin", "vLLM cannot find it. Install the package with pip.")
    elif allowed is not None and KEY not in allowed.split(","):
        yield Finding("problem", "plugin", f"VLLM_PLUGINS leaves it out. Add {KEY} to that list.")
    elif switched_off():
        yield Finding("warning", "plugin", f"it is switched off. Unset {OFF_SWITCH} to use it.")
    else:
        yield Finding("ok", "plugin", "vLLM will load it")
    if KEY in additional:
        try:
            yield Finding("ok", "options", str(Options.parse(additional[KEY])))
        except ConfigError as error:
            yield Finding("problem", "options", one_line(error))


def _modules_of_all_processes() -> list[str]:
    from ascend_spec.hosts.patches import PATCHES

    adapter = adapter_name()
    mixins = ["frontend.hooks", "scheduler.scheduler", "worker.worker", f"{adapter}.runner"]
    patches = [f"patches.{patch.name}" for patch in PATCHES if patch.releases.holds()]
    return [f"ascend_spec.hosts.{name}" for name in (f"planning.plan_{adapter}", *mixins, *patches)]


def check_on_device(vocab: int) -> Iterator[Finding]:
    import torch

    from ascend_spec.hosts import patches
    from ascend_spec.hosts.worker.device import device_has_nan
    from ascend_spec.trial.backends import choose_backend

    if emulator.is_active():
        device, wanted = torch.device("cpu"), "triton" if installed("triton") else "torch"
        vocab = min(vocab, 1000)  # The kernels are interpreted.
        yield Finding("warning", "device", "no NPU is in use; the checks below ran on the emulator")
    else:
        npu, device, wanted = import_module("torch_npu").npu, torch.device("npu"), "auto"
        yield Finding("ok", "device", f"{npu.device_count()} x {npu.get_device_name(0)}")

    try:
        import_module("vllm_ascend.utils").adapt_patch(is_global_patch=True)
        import_module("vllm_ascend.worker.worker")
        check_host(_modules_of_all_processes())
        yield Finding("ok", "hooks", "the host has the methods and arguments that we extend")
        for method, names in patches.stacks().items():
            yield Finding("ok", "patch order", f"{method}, from inside out: {', '.join(names)}")
    except ConfigError as error:
        yield Finding("problem", "hooks", one_line(error))

    # A chip without Triton is a 310P, which has no bfloat16 either.
    dtype = torch.bfloat16 if find_spec("triton") else torch.float16
    if not (has_nan := device_has_nan()):
        yield Finding("warning", "NaN guard", "it is off, because this device does not produce NaN")
    try:
        choice = choose_backend(wanted, vocab, dtype, device, has_nan=has_nan)
    except ConfigError as error:
        yield Finding("warning" if wanted == "triton" else "problem", "back end", one_line(error))
        return
    detail = f"{choice.backend.name}, whose tokens on this device equal the reference's"
    yield Finding("warning" if choice.warning else "ok", "back end", choice.warning or detail)
