"""Adapts the V1 model runner, of vllm-ascend 0.23 to 0.30. It runs in the workers."""
