"""Which host is installed."""

import pytest

from ascend_spec.hosts import traits
from ascend_spec.hosts.patches import PATCHES
from ascend_spec.hosts.releases import Releases, adapter_name

ONLY_WITH = "runs only with"
IS_V1 = adapter_name() == "v1"
SLICES_FOR_THE_DRAFTER = traits.LEAVES_DRAFTER_SP_TO_THE_PROPOSER.holds()
# 0.35 counts the longest draft as drafted, whatever is then scheduled.
VERIFIED_TOKENS = "spec_decode_num_draft_tokens" if IS_V1 else "spec_decode_num_verified_tokens"


def is_patched(name):
    """Whether the installed release has this patch's fault."""
    (patch,) = (patch for patch in PATCHES if patch.name == name)
    return patch.releases.holds()


def only_with(trait):
    return pytest.mark.skipif(not trait.holds(), reason=f"{ONLY_WITH} {trait}")


on_v1 = pytest.mark.skipif(not IS_V1, reason="concerns the V1 adapter")
on_v2 = pytest.mark.skipif(IS_V1, reason="concerns the V2 adapter")
with_dspark = only_with(Releases(25))  # vllm-ascend 0.24 has it, but its vLLM refuses the method.
oldest_and_newest = pytest.mark.skipif(
    Releases(24, 30).holds(), reason="the emulator has this shape's operators for 0.23 and 0.35"
)
with_our_sp = only_with(traits.LEAVES_DRAFTER_SP_TO_THE_PROPOSER)
# 0.35 is slow to emulate, so what only repeats the V1 adapter's result is left to `full`.
extended_on_v2 = pytest.mark.engine if IS_V1 else pytest.mark.extended
extended_on_v1 = pytest.mark.extended if IS_V1 else pytest.mark.engine
