"""The adapter for vllm-ascend 0.23 and its V1 model runner."""
