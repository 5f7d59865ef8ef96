"""Applies the acceptance rules to [B, K + 1] tensors.

p is the target's distribution, and q the draft's. A draft that is missing, as the last always is,
has p = 0: nothing is accepted at or after it.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ascend_spec.ops.torch_backend.tiles import indices


def first_true(test: Callable[..., Tensor], left: Tensor, right: Tensor) -> Tensor:
    """Returns the first column of `left` in which `test` holds, as [B, 1]. There must be one."""
    # As floats, since not every NPU finds the largest of other types on its vector cores.
    flags = test(left, right, out=torch.empty_like(left, dtype=torch.float32))
    return flags.argmax(1, keepdim=True)


def while_equal(picks: Tensor, drafts: Tensor, max_logits: Tensor) -> Tensor:
    """Counts the drafts that equal the target's own picks. A row with no token picks none."""
    return first_true(torch.logical_or, picks != drafts, max_logits.isneginf())


def standard(ratio: Tensor, uniforms: Tensor) -> Tensor:
    """Counts the drafts before the first rejection. Each passes with probability min(1, p / q)."""
    passed = torch.lt(uniforms, ratio, out=torch.empty_like(ratio))  # NaN, from 0 / 0, fails.
    return passed.argmin(1, keepdim=True)


def block_survival(ratio: Tensor) -> Tensor:
    """Returns the block rule's w, where w[0] = 1 and w[i + 1] = min(1, w[i] p[i] / q[i]).

    w[i] is the probability that at least i drafts are kept, given the first i.
    """
    survival = [torch.ones_like(ratio[:, 0])]
    for step_ratio in ratio[:, :-1].unbind(1):
        survival.append((survival[-1] * step_ratio).clamp_(max=1))
    return torch.stack(survival, dim=1)


def block(survival: Tensor, surplus: Tensor, uniforms: Tensor) -> Tensor:
    """Returns the length of the longest prefix that passes its own test (Sun et al. 2024).

    Arguments are for the prefixes of lengths 1..K. `surplus` is the sum of max(w p - q, 0) over
    the row after the prefix, which is w where no draft follows. A prefix passes with probability
    surplus / (surplus + 1 - w).
    """
    passed = uniforms * (surplus + (1 - survival)) < surplus
    lengths = indices(passed.shape[1] + 1, passed.device, torch.int32)[1:]  # For a 310P's `amax`.
    return (passed * lengths).amax(1, keepdim=True).long()
