"""Reads a `vllm serve` command, from words or from a launch script."""
