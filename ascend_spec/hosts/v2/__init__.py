"""Adapts the V2 model runner, of vllm-ascend 0.35. It runs in the workers."""
