"""Chooses the back end at start-up, and checks its tokens on the device against the CPU's."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from importlib.util import find_spec

import torch

from ascend_spec.ops.interface import Backend
from ascend_spec.ops.torch_backend import TorchBackend
from ascend_spec.options import CannotServe, ConfigError
from ascend_spec.warmup import WarmupSpec, warmup_calls


@dataclass(frozen=True)
class Choice:
    """Holds the chosen back end, the reason for it, and a warning if it is a fallback."""

    backend: Backend
    because: str
    warning: str | None = None


def choose_backend(
    wanted: str,
    vocab: int,
    dtype: torch.dtype,
    device: torch.device,
    *,
    has_nan: bool = True,
    warmup: WarmupSpec | None = None,
    log: Callable[[str], None] = lambda message: None,
    on_any_rank: Callable[[str | None], str | None] = lambda failure: failure,
) -> Choice:
    """Returns the back end to serve with. All but torch on a CPU are first checked on `device`.

    `auto` is Triton on an accelerator that has it, if its kernels pass their check there.

    Args:
        has_nan: whether the device's arithmetic has NaN. If not, the check leaves NaN out.
        warmup: what this server can ask of the back end; by default, everything.
        log: takes the messages before and after a compile.
        on_any_rank: from this rank's failure, or None, to that of any rank that samples the same
            requests. Back ends may round a near-tie differently, so all must choose the same one.
    """
    asked = None if wanted == "auto" else "the option `backend` names it"
    if wanted != "triton" and not _is_accelerator(device):
        return Choice(TorchBackend(), asked or "the device is a CPU")

    def warmup_tokens(backend: Backend, on: torch.device) -> list[list[list[int]]]:
        return [call(backend).tolist() for call in warmup_calls(vocab, dtype, on, has_nan, warmup)]

    expected = cache(lambda: warmup_tokens(TorchBackend(), torch.device("cpu")))

    def failure_of(make: Callable[[], Backend]) -> str | None:
        """Runs the warm-up, which compiles the kernels, and returns what went wrong or None."""
        try:
            on_cpu, found = expected(), warmup_tokens(make(), device)
        except Exception as error:  # A compiler or a device can fail in any way.
            return f"{type(error).__name__}: {' '.join(str(error).split())[:500]}"
        for tokens, right in zip(found, on_cpu, strict=True):
            if tokens != right:
                return f"tokens {tokens}, where the CPU gives {right}"
        return None

    problem = None
    lacks_triton = on_any_rank(None if find_spec("triton") else "no Triton")
    if wanted == "triton" or (wanted == "auto" and not lacks_triton):
        log("compiling the kernels, or loading them from Triton's cache. This can take a minute.")
        start = time.monotonic()
        if not (cause := on_any_rank(failure_of(partial(_triton_backend, device)))):
            log(f"the kernels were compiled and checked in {time.monotonic() - start:.1f} s.")
            return Choice(_triton_backend(device), "its kernels passed their check on this device")
        problem = f"the Triton kernels failed their start-up check on {device.type} ({cause})."
        if wanted == "triton":
            raise ConfigError(f'{problem} Set backend to "auto" or "torch".')
    if cause := on_any_rank(failure_of(TorchBackend)):
        raise CannotServe(
            f"{problem + ' Also, ' if problem else ''}the torch back end failed its start-up "
            f"check on {device.type} ({cause})"
        )
    if problem:
        warning = f"{problem} The torch back end serves: as exact, but slower."
        return Choice(TorchBackend(), "the Triton kernels failed their check", warning)
    return Choice(TorchBackend(), asked or "Triton is not installed")


def _is_accelerator(device: torch.device) -> bool:
    return device.type != "cpu"


def _triton_backend(device: torch.device) -> Backend:
    from ascend_spec.ops.triton_backend import TritonBackend

    return TritonBackend(device)
