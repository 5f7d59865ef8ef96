"""The acceptance rules, on per-draft numbers. p is the target's distribution, q the draft's.

A draft that is missing has p = 0, so nothing is accepted at or after it.
"""

import torch
from torch import Tensor


def leading_true(flags: Tensor) -> Tensor:
    """[B, K] bool -> [B]: how many entries come before the first False."""
    stop = torch.nn.functional.pad((~flags).float(), (0, 1), value=1.0)
    return stop.argmax(1)


def standard(p: Tensor, q: Tensor, uniforms: Tensor) -> Tensor:
    """Accept each draft with probability min(1, p / q), up to the first rejection."""
    return leading_true((uniforms * q < p) & (q > 0))


def block_survival(p: Tensor, q: Tensor) -> Tensor:
    """[B, K + 1]: w[0] = 1 and w[i + 1] = min(1, w[i] p[i] / q[i]).

    w[i] is the probability that at least i drafts are kept, given the first i.
    """
    ratio = torch.where(q > 0, p / q, 0.0).clamp_(max=1e30)
    survival = [torch.ones_like(p[:, 0])]
    for step_ratio in ratio.unbind(1):
        survival.append((survival[-1] * step_ratio).clamp_(max=1))
    return torch.stack(survival, dim=1)


def block(survival: Tensor, surplus: Tensor, uniforms: Tensor) -> Tensor:
    """Sun et al. 2024: keep the longest prefix that passes its own test.

    Arguments are [B, K], for the prefixes of length 1..K. `surplus` is the sum of
    max(w p - q, 0) over the row after the prefix, which is w where no draft follows.
    A prefix passes with probability surplus / (surplus + 1 - w).
    """
    passed = uniforms * (surplus + (1 - survival)) < surplus
    lengths = torch.arange(1, passed.shape[1] + 1, device=passed.device)
    return (passed * lengths).amax(1)
