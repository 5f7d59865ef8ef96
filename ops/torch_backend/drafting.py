"""Makes a draft's noise, and keeps its q."""

from torch import Tensor

from ascend_spec.ops import noise
from ascend_spec.ops.interface import Batch, DraftDistributions
from ascend_spec.ops.torch_backend.keys import keys_at
from ascend_spec.ops.torch_backend.tiles import indices


def draft_noise(batch: Batch, step: int | Tensor, vocab: int, coupled: Tensor | None) -> Tensor:
    """Returns the [B, length] noise of a step. A round's first step makes that of all its steps."""
    if (ahead := batch.draft_round) is None:
        steps = step.reshape(-1, 1) if isinstance(step, Tensor) else step
        return _noise_at(batch, steps, vocab, coupled)[:, 0]
    if ahead.noise is None:
        ahead.noise = _noise_at(batch, range(ahead.num_steps), vocab, coupled)
    if isinstance(step, Tensor):
        return ahead.noise[indices(len(batch), step.device), step.expand(len(batch))]
    return ahead.noise[:, step]


def _noise_at(batch: Batch, steps: noise.Steps, vocab: int, coupled: Tensor | None) -> Tensor:
    """Returns [B, N, length], for N steps that all requests share or that each has for itself."""
    positions = batch.positions[:, None]
    if batch.method != "coupled" and coupled is None:
        return noise.make_exp_noise(keys_at(batch, positions), noise.Stream.DRAFT, vocab, steps)
    if isinstance(steps, range):
        steps = indices(len(steps), positions.device)
    if coupled is None or batch.method == "coupled":
        return noise.make_exp_noise(keys_at(batch, positions + steps), noise.Stream.COUPLED, vocab)
    couples = coupled[:, None]
    key = keys_at(batch, positions + couples * steps)
    steps = couples * (noise.COUPLED_STEP - steps) + steps
    return noise.make_exp_noise(key, noise.Stream.DRAFT, vocab, steps)


def keep(
    q: DraftDistributions, batch: Batch, step: int | Tensor, logits: Tensor, summaries: Tensor
) -> None:
    # One index into a contiguous view. An NPU would copy a strided view whole, out and back.
    memo = {} if batch.memo is None or isinstance(step, Tensor) else batch.memo
    if (keep, step) not in memo:
        memo[keep, step] = q.slots * q.logits.shape[1] + step
    q.logits.flatten(0, 1).index_copy_(0, memo[keep, step], logits)
    q.summaries.flatten(0, 1).index_copy_(0, memo[keep, step], summaries)
