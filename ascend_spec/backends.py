"""Chooses the back end, once, and proves it on the device, against the CPU, before it serves."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from ascend_spec.batch import SamplingBatch
from ascend_spec.ops.interface import Backend, Batch, DraftDistributions, Hints
from ascend_spec.ops.torch_backend import TorchBackend
from ascend_spec.options import OFF_SWITCH, ConfigError

_DRAFTS = 2
# A request for each path: greedy, unfiltered, a small top-k, a large top-k, and one for NaN.
_REQUESTS: dict[str, list[float]] = {
    "temperature": [0.0, 1.0, 0.7, 1.0, 1.0],
    "top_k": [0, 0, 20, 300, 0],
    "top_p": [1.0, 1.0, 0.9, 1.0, 0.9],
    "min_p": [0.0, 0.0, 0.01, 0.0, 0.0],
}


@dataclass(frozen=True)
class Choice:
    backend: Backend
    warning: str | None = None


def choose_backend(
    wanted: str,
    vocab: int,
    dtype: torch.dtype,
    device: torch.device,
    *,
    has_nan: bool = True,
    on_any_rank: Callable[[str | None], str | None] = lambda failure: failure,
) -> Choice:
    """`auto` is Triton on an accelerator that has it, if its kernels pass their check there.

    Args:
        has_nan: whether the device's arithmetic has NaN. If not, the check leaves NaN out.
        on_any_rank: from this rank's failure, or None, to that of any rank that samples the same
            requests. Back ends may round a near-tie differently, so all must choose the same one.
    """
    if wanted != "triton" and not _is_accelerator(device):
        return Choice(TorchBackend())

    def trial_tokens(backend: Backend, on: torch.device) -> list[list[list[int]]]:
        return [call(backend).tolist() for call in trial_calls(vocab, dtype, on, has_nan)]

    expected = trial_tokens(TorchBackend(), torch.device("cpu"))

    def failure_of(make: Callable[[], Backend]) -> str | None:
        """Also compiles every variant that serving this model can need."""
        try:
            found = trial_tokens(make(), device)
        except Exception as error:  # A compiler or a device can fail in any way.
            return f"{type(error).__name__}: {' '.join(str(error).split())[:500]}"
        for tokens, right in zip(found, expected, strict=True):
            if tokens != right:
                return f"tokens {tokens}, where the CPU gives {right}"
        return None

    problem = None
    lacks_triton = on_any_rank(None if find_spec("triton") else "no Triton")
    if wanted == "triton" or (wanted == "auto" and not lacks_triton):
        if not (cause := on_any_rank(failure_of(partial(_triton_backend, device)))):
            return Choice(_triton_backend(device))
        problem = f"the Triton kernels failed their start-up check on {device.type} ({cause})."
        if wanted == "triton":
            raise ConfigError(f'{problem} Set backend to "auto" or "torch".')
    if cause := on_any_rank(failure_of(TorchBackend)):
        raise ConfigError(
            f"{problem + ' Also, ' if problem else ''}the torch back end failed its start-up "
            f"check on {device.type} ({cause}). Set {OFF_SWITCH}=0 to run the stock host."
        )
    warning = problem and f"{problem} The torch back end serves: as exact, but slower."
    return Choice(TorchBackend(), warning)


def _is_accelerator(device: torch.device) -> bool:
    return device.type != "cpu"


def _triton_backend(device: torch.device) -> Backend:
    from ascend_spec.ops.triton_backend import TritonBackend

    return TritonBackend(device)


def trial_calls(
    vocab: int, dtype: torch.dtype, device: torch.device, has_nan: bool = True
) -> Iterator[Callable[[Backend], Tensor]]:
    size, generator = len(_REQUESTS["temperature"]), torch.Generator().manual_seed(0)
    with torch.device("cpu"):
        ranks = torch.rand(size, _DRAFTS + 1, vocab, generator=generator).argsort(2) + 1
        target = -2 * ranks.log()
        draft = target[:, :_DRAFTS] + torch.randn(size, _DRAFTS, vocab, generator=generator)
        if has_nan:
            target[-1, 1, -1] = torch.nan
        batch: Batch = SamplingBatch(
            seeds=torch.arange(size) * 3**33,
            positions=torch.arange(size),
            **{name: torch.tensor(values) for name, values in _REQUESTS.items()},  # type: ignore[arg-type]
        ).to(device)
    target, draft = target.to(device, dtype).flatten(0, 1), draft.to(device, dtype)

    def run(backend: Backend, logits: Tensor, sampled: bool, **changes: Any) -> Tensor:
        changed = replace(batch, **changes)
        steps = [backend.sample_draft(draft[:, step], changed, step) for step in range(_DRAFTS)]
        drafts, summaries = (torch.stack(part, dim=1) for part in zip(*steps, strict=True))
        q = DraftDistributions(draft, summaries, batch.positions) if sampled else None
        return backend.verify(logits, None, drafts.int(), changed, q).token_ids

    unfiltered: dict[str, Any] = dict.fromkeys(["top_k", "top_p", "min_p"])
    small_k = torch.full_like(batch.seeds, 20)
    yield partial(run, logits=target, sampled=True)
    yield partial(run, logits=target, sampled=False, method="coupled", **unfiltered)
    # Penalties and masks hand over fp32 logits, whatever the model's dtype.
    yield partial(run, logits=target.float(), sampled=True, method="block")
    yield partial(
        run, logits=target.float(), sampled=False, top_k=small_k, hints=Hints(max_top_k=20)
    )
