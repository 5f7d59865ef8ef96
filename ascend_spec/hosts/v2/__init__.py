"""The adapter for vllm-ascend 0.35 and its V2 model runner."""
