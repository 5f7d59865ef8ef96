"""What "exact" means, in float64 and by definition, and a test of fit against it."""

import math

import numpy as np
import torch
from scipy.stats import chi2

# Seeds are fixed, so this only sets how far a sampler may stray, not how often a test flakes.
SIGNIFICANCE = 1e-4


def distribution(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    x = torch.as_tensor(logits).double()
    if temperature < 1e-5:
        return torch.eye(len(x), dtype=torch.float64)[int((x == x.max()).nonzero()[0])]
    weight = (
        (x == math.inf).double() if x.max() == math.inf else ((x - x.max()) / temperature).exp()
    )
    weight[weight < min_p] = 0
    if 0 < top_k < len(x):
        weight[x < x.topk(top_k).values[-1]] = 0
    if top_p < 1:
        values, level = x.unique(return_inverse=True)
        mass = torch.zeros_like(values).index_add_(0, level, weight)
        mass_above = mass.flip(0).cumsum(0).flip(0) - mass
        weight[mass_above[level] >= top_p * weight.sum()] = 0
    return weight / weight.sum()


def chain(first, transitions, length):
    """The joint distribution of a Markov chain, with one axis per token."""
    joint = first
    for _ in range(length - 1):
        joint = joint[..., None] * transitions
    return joint


def p_value(samples, joint):
    """Chi-square fit of `samples` [trials, length] to `joint`; 0 if an impossible one occurs."""
    joint = np.asarray(joint, dtype=np.float64)
    samples = np.asarray(samples).reshape(len(samples), -1)
    if ((samples < 0) | (samples >= joint.shape)).any():
        return 0.0
    observed = np.bincount(np.ravel_multi_index(samples.T, joint.shape), minlength=joint.size)
    expected = joint.ravel() / joint.sum() * len(samples)
    if observed[expected == 0].any():
        return 0.0
    large = expected >= 5
    observed = np.append(observed[large], observed[~large].sum())
    expected = np.append(expected[large], expected[~large].sum())
    observed, expected = observed[expected > 0], expected[expected > 0]
    assert len(expected) > 1 or joint.max() == joint.sum(), "too few samples to test"
    return chi2.sf(((observed - expected) ** 2 / expected).sum(), len(expected) - 1)


def fits(samples, joint):
    return p_value(samples, joint) > SIGNIFICANCE
