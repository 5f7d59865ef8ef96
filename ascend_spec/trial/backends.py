"""Chooses the back end at start-up: the first whose tokens on the device are the CPU's."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any

import torch

from ascend_spec.ops.interface import Backend
from ascend_spec.ops.native import TIMED_ROWS, Job, NativeRows
from ascend_spec.ops.torch_backend import TorchBackend
from ascend_spec.options import CannotServe, ConfigError
from ascend_spec.trial.results import Outcome, Outcomes, Stage
from ascend_spec.trial.stages import TrialSpec, describe, outcomes_of
from ascend_spec.trial.warmup import Call, Calls, WarmupSpec

OfAllRanks = Callable[[Any], list[Any]]


@dataclass(frozen=True)
class Choice:
    """Holds the chosen back end, the reason for it, and a warning if it is a fallback."""

    backend: Backend
    because: str
    warning: str | None = None
    time_ratios: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    """A step's time over that of the host's sampler, by case and batch size."""
    lookup_failure: str | None = None  # Of a lookup that was optional.


class NoBackend(CannotServe):
    """Says that no back end passed its check."""


class _Failed(Exception):
    pass


def choose_backend(
    wanted: str,
    vocab: int,
    dtype: torch.dtype,
    device: torch.device,
    *,
    has_nan: bool = True,
    warmup: WarmupSpec | None = None,
    samplers: str | None = None,
    log: Callable[[str], None] = lambda message: None,
    of_all_ranks: OfAllRanks = lambda value: [value],
) -> Choice:
    """Returns the back end to serve with. All but torch on a CPU are first checked on `device`.

    `auto` is Triton on an accelerator that has it, if its kernels pass their check there.

    Args:
        has_nan: whether the device's arithmetic has NaN. If not, the check leaves NaN out.
        warmup: what this server can ask of the back end; by default, everything.
        samplers: the adapter's `standalone` module, to time the host's sampler too.
        log: takes the messages before and after a compile.
        of_all_ranks: from this rank's value to those of all that sample the same requests. Back
            ends may round a near-tie differently, so all must choose the same one.
    """
    asked = None if wanted == "auto" else "the option `backend` names it"
    if wanted != "triton" and not _is_accelerator(device):
        return Choice(TorchBackend(), asked or "the device is a CPU")
    spec = TrialSpec(
        vocab=vocab,
        dtype=dtype,
        device=device,
        has_nan=has_nan,
        warmup=warmup or WarmupSpec(),
        times_native=wanted == "auto",
        samplers=samplers,
    )
    problem, has_triton = None, all(of_all_ranks(find_spec("triton") is not None))
    if wanted == "triton" or (wanted == "auto" and has_triton):
        log("compiling and checking the kernels. The first start can take a few minutes.")
        start = time.monotonic()
        try:
            backend, outcomes = _checked("triton", spec, of_all_ranks)
        except _Failed as cause:
            problem = f"the Triton kernels failed their start-up check on {device.type} ({cause})."
        else:
            log(f"the kernels were compiled and checked in {time.monotonic() - start:.1f} s.")
            because = "its kernels passed their check on this device" + _notes_on(outcomes)
            return _choice(backend, because, None, outcomes)
        if wanted == "triton":
            raise ConfigError(f'{problem} Set backend to "auto" or "torch".')
    try:
        backend, outcomes = _checked("torch", spec, of_all_ranks)
    except _Failed as cause:
        raise NoBackend(
            f"{problem + ' Also, ' if problem else ''}the torch back end failed its start-up "
            f"check on {device.type} ({cause})"
        ) from None
    because = "the Triton kernels failed their check" if problem else "Triton is not installed"
    warning = problem and f"{problem} The torch back end serves: as exact, but slower."
    return _choice(backend, asked or because, warning, outcomes)


def _choice(backend: Backend, because: str, warning: str | None, outcomes: Outcomes) -> Choice:
    lookup_failure = outcomes["lookup"]["failure"] if "lookup" in outcomes else None
    return Choice(backend, because, warning, _value(outcomes, "host"), lookup_failure)


def make_backend(name: str, device: torch.device, outcomes: Outcomes, **settings: Any) -> Backend:
    """Returns that back end, with only the short cuts that its trial has shown to work."""
    if name == "torch":
        return TorchBackend()
    from ascend_spec.ops.triton_backend import TritonBackend

    is_direct = "direct launch" in outcomes and not outcomes["direct launch"]["failure"]
    shown = {"direct_launch": is_direct, "native": _value(outcomes, "native")}
    return TritonBackend(device, **shown | settings)


def first_difference(
    backend: Backend, calls: Mapping[str, Call], on_cpu: Mapping[str, Call]
) -> str | None:
    """Makes each call, and describes the first whose tokens are not those of its twin on a CPU."""
    for name, call in calls.items():
        tokens, right = call(backend).tolist(), _reference_tokens(on_cpu[name])
        if tokens != right:
            return f"{name} gave the tokens {tokens}, where the CPU gives {right}"
    return None


def _reference_tokens(on_cpu: Call) -> list[Any]:
    return on_cpu(TorchBackend()).tolist()


def _checked(name: str, spec: TrialSpec, of_all_ranks: OfAllRanks) -> tuple[Backend, Outcomes]:
    """Returns a back end that is ready, and its trial. If any rank fails, all raise `_Failed`."""
    outcomes: Outcomes = {}
    failure = None
    if _is_accelerator(spec.device):
        outcomes, path = outcomes_of(name, spec)
        if (failure := outcomes["check"]["failure"]) and outcomes["check"]["is_verdict"]:
            failure += f"; to try again, delete {path}"
    _raise_first(of_all_ranks(failure))
    if spec.times_native and name == "triton":
        native = _shared(of_all_ranks(_value(outcomes, "native")))
        outcomes["native"] = Outcome(failure=None, value=native, is_verdict=True)
    try:  # This loads the kernels into this process, so that no request waits for that.
        backend = make_backend(name, spec.device, outcomes)
        calls, on_cpu = (
            Calls(spec.vocab, spec.dtype, on, spec.has_nan, spec.warmup)
            for on in (spec.device, torch.device("cpu"))
        )
        failure = first_difference(backend, calls.warmup(), on_cpu.warmup())
    except Exception as error:  # A compiler or a device can fail in any way.
        failure = describe(error)
    _raise_first(of_all_ranks(failure))
    if spec.warmup.lookup == "optional":
        try:
            _raise_first(
                of_all_ranks(outcomes["lookup"]["failure"] if "lookup" in outcomes else None)
            )
            _raise_first(of_all_ranks(_lookup_failure(backend, calls, on_cpu)))
        except _Failed as cause:
            outcomes["lookup"] = Outcome(failure=str(cause), value=None, is_verdict=False)
    return backend, outcomes


def _lookup_failure(backend: Backend, calls: Calls, on_cpu: Calls) -> str | None:
    try:
        return first_difference(backend, calls.lookup(), on_cpu.lookup())
    except Exception as error:
        return describe(error)


def _raise_first(failures: list[str | None]) -> None:
    if first := next(filter(None, failures), None):
        raise _Failed(first)


def _shared(by_rank: list[NativeRows]) -> dict[Job, list[int]]:
    """Returns the jobs and sizes at which the native operators have won on every rank."""
    return {
        job: [rows for rows in TIMED_ROWS if all(rows in won.get(job, ()) for won in by_rank)]
        for job in by_rank[0]
    }


def _notes_on(outcomes: Outcomes) -> str:
    notes = ""
    if "direct launch" in outcomes and (failure := outcomes["direct launch"]["failure"]):
        notes += f"; Triton launches them, as a direct launch failed ({failure})"
    for job, sizes in _value(outcomes, "native").items():
        if sizes:
            notes += f"; torch is faster for the {job} near {', '.join(map(str, sizes))} rows"
    return notes


def _value(outcomes: Outcomes, stage: Stage) -> Any:
    return (stage in outcomes and outcomes[stage]["value"]) or {}


def _is_accelerator(device: torch.device) -> bool:
    return device.type != "cpu"
