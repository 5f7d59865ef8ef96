"""Which host is installed."""

import pytest

from ascend_spec.hosts.versions import adapter_name

STABLE = adapter_name() == "v1"

on_stable = pytest.mark.skipif(not STABLE, reason="concerns vllm-ascend 0.23")
on_newest = pytest.mark.skipif(STABLE, reason="concerns vllm-ascend 0.35")
