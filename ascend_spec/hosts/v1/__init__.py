"""The adapter for vllm-ascend 0.23 to 0.30, and their V1 model runner."""
