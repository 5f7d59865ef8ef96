"""Implements the back end as fused Triton kernels, within the limits of the NPU's vector cores.

No vector is int64, nothing is gathered, sorted or summed cumulatively, and a grid has one
dimension, no larger than the number of cores. Kernels stay short and shallow, because the time
that the NPU's compiler takes to order their memory accesses grows very steeply with both.

    a draft:         draft_scan -> filter -> search -> draft
    a verification:  scan -> filter -> search -> score -> surplus -> finish -> recover

A batch without filters skips `filter` and `search`, and one with small top-ks `search`. Only the
block rule needs `surplus`. Coupled requests take `pick` in the place of `score` and `recover`, and
a greedy batch runs only `scan` and `finish`. `row_stats.py` lays out what they hand on.

A kernel whose loads cannot run ahead takes its items in a `while` loop. In a `for` loop the
compiler keeps two of each buffer, and spends scalar work on choosing between them.
"""

from ascend_spec.ops.triton_backend.backend import TritonBackend

__all__ = ["TritonBackend"]
