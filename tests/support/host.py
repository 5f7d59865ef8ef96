"""Which host is installed."""

import pytest

from ascend_spec.hosts.releases import adapter_name

IS_0_23 = adapter_name() == "v1"
# 0.35 counts the longest draft as drafted, whatever is then scheduled.
VERIFIED_TOKENS = "spec_decode_num_draft_tokens" if IS_0_23 else "spec_decode_num_verified_tokens"

on_0_23 = pytest.mark.skipif(not IS_0_23, reason="concerns vllm-ascend 0.23")
on_0_35 = pytest.mark.skipif(IS_0_23, reason="concerns vllm-ascend 0.35")
# That host is slow to emulate, so what only repeats 0.23's result is left to `full`.
extended_on_0_35 = pytest.mark.engine if IS_0_23 else pytest.mark.extended
