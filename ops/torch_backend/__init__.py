"""Implements the back end in plain torch, for 310P, the CPU and as the fallback. It never syncs."""

from ascend_spec.ops.torch_backend.backend import TorchBackend

__all__ = ["TorchBackend"]
