"""Compiles Triton kernels for the NPU, and runs the compiler's final IR on the CPU.

It needs triton-ascend in the place of stock Triton, which `scripts/with_compiler.sh` arranges.
A run shows a wrong lowering, buffers that overlap, an access out of bounds and a flag that would
hang. It shows neither a race between pipes nor the hardware's rounding.
"""
