"""Which host is installed."""

import pytest

from ascend_spec.hosts.versions import adapter_name

STABLE = adapter_name() == "v1"
# The newest host counts the longest draft as drafted, whatever is then scheduled.
VERIFIED_TOKENS = "spec_decode_num_draft_tokens" if STABLE else "spec_decode_num_verified_tokens"

on_stable = pytest.mark.skipif(not STABLE, reason="concerns vllm-ascend 0.23")
on_newest = pytest.mark.skipif(STABLE, reason="concerns vllm-ascend 0.35")
# That host is slow to emulate, so what only repeats the stable host's result is left to `full`.
extended_on_newest = pytest.mark.engine if STABLE else pytest.mark.extended
