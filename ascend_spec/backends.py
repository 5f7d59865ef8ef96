"""Chooses the back end, once, and proves the Triton kernels on the device before they serve."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor

from ascend_spec.batch import SamplingBatch
from ascend_spec.ops.interface import Backend, Batch, DraftDistributions, Method
from ascend_spec.ops.torch_backend import TorchBackend
from ascend_spec.options import ConfigError

_DRAFTS = 2
# A request for each path: greedy, plain, the walk, the search, and NaN.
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


def choose_backend(wanted: str, vocab: int, dtype: torch.dtype, device: torch.device) -> Choice:
    """`auto` is Triton on an accelerator that has it, if its kernels pass their check there."""
    if wanted == "torch" or (
        wanted == "auto" and (device.type == "cpu" or not find_spec("triton"))
    ):
        return Choice(TorchBackend())
    try:
        from ascend_spec.ops.triton_backend import TritonBackend

        backend = TritonBackend(device)
        check_against_torch(backend, vocab, dtype, device)
    except Exception as error:  # A compiler can fail in any way.
        cause = f"{type(error).__name__}: {' '.join(str(error).split())[:500]}"
        problem = f"the Triton kernels failed their start-up check on {device.type} ({cause})."
        if wanted == "triton":
            raise ConfigError(f'{problem} Set backend to "auto" or "torch".') from error
        return Choice(TorchBackend(), f"{problem} The torch back end serves: as exact, but slower.")
    return Choice(backend)


def check_against_torch(
    backend: Backend, vocab: int, dtype: torch.dtype, device: torch.device
) -> None:
    """Also compiles every variant that serving this model can need."""
    for call in trial_calls(vocab, dtype, device):
        found, expected = call(backend).tolist(), call(TorchBackend()).tolist()
        if found != expected:
            raise ArithmeticError(f"tokens {found}, where the torch back end gives {expected}")


def trial_calls(
    vocab: int, dtype: torch.dtype, device: torch.device
) -> Iterator[Callable[[Backend], Tensor]]:
    size, generator = len(_REQUESTS["temperature"]), torch.Generator().manual_seed(0)
    with torch.device("cpu"):
        ranks = torch.rand(size, _DRAFTS + 1, vocab, generator=generator).argsort(2) + 1
        target = -2 * ranks.log()
        draft = target[:, :_DRAFTS] + torch.randn(size, _DRAFTS, vocab, generator=generator)
        target[-1, 1, -1] = torch.nan
        batch: Batch = SamplingBatch(
            seeds=torch.arange(size) * 3**33,
            positions=torch.arange(size),
            **{name: torch.tensor(values) for name, values in _REQUESTS.items()},  # type: ignore[arg-type]
        ).to(device)
    target, draft = target.to(device, dtype).flatten(0, 1), draft.to(device, dtype)

    def run(backend: Backend, method: Method, logits: Tensor, sampled: bool) -> Tensor:
        own = replace(batch, method=method)
        steps = [backend.sample_draft(draft[:, step], own, step) for step in range(_DRAFTS)]
        drafts, summaries = (torch.stack(part, dim=1) for part in zip(*steps, strict=True))
        q = DraftDistributions(draft, summaries, batch.positions) if sampled else None
        return backend.verify(logits, None, drafts.int(), own, q).token_ids

    yield partial(run, method="standard", logits=target, sampled=True)
    yield partial(run, method="coupled", logits=target, sampled=False)
    # Penalties and masks hand over fp32 logits, whatever the model's dtype.
    yield partial(run, method="block", logits=target.float(), sampled=True)
    yield partial(run, method="standard", logits=target.float(), sampled=False)
