"""Rows of logits in the shapes that are hard for filters."""

import torch

ROW_KINDS = ["peaked", "normal", "flat", "tied", "masked", "infinite"]


def make_rows(kind, rows, vocab, seed):
    generator = torch.Generator().manual_seed(seed)
    normal = torch.randn(rows, vocab, generator=generator)
    if kind == "peaked":
        return 12 - 2.2 * (normal.argsort(1) + 1.0).log()
    if kind == "flat":
        return torch.full((rows, vocab), -3.0)
    if kind == "tied":
        return normal.round()
    if kind == "masked":
        return normal.masked_fill(normal < normal.amax(1, keepdim=True) - 1, -torch.inf)
    if kind == "infinite":
        return normal.masked_fill(normal >= normal.amax(1, keepdim=True) - 0.5, torch.inf)
    return 3 * normal
