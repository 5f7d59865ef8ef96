"""Measures the cost of verification beside the installed host's sampler: `ascend-spec bench`."""
