"""`ascend-spec bench`: the cost of verification, beside the installed host's sampler."""
