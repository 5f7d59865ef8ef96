"""Implements the back end as fused Triton kernels, within the limits of the NPU's vector cores.

No vector is int64, nothing is gathered, sorted or summed cumulatively, and a grid has one
dimension, no larger than the number of cores. Kernels stay short and shallow, because the time
that the NPU's compiler takes to order their memory accesses grows very steeply with both.

    scan -> filter -> search -> pick -> residual -> recovered_tokens -> finish

A batch without filters skips `filter` and `search`, and one with small top-ks `search`. One without
sampled drafts skips the two before `finish`, and a greedy one runs only the first and the last.
"""

from ascend_spec.ops.triton_backend.backend import TritonBackend

__all__ = ["TritonBackend"]
