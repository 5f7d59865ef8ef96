"""A full graph of MLA is replayed as if each request had the longest draft.

The host captures a graph for each length of a schedule, and then gives attention the wrong queries.
"""

import functools
from dataclasses import replace
from pkgutil import resolve_name
from typing import Any

from ascend_spec.hosts.patching import Stock, override, wrap


@functools.cache
def replay_mla_at_the_steps_length() -> None:
    wrap(resolve_name(_AtTheStepsLength.HOST), _AtTheStepsLength())


class _AtTheStepsLength:
    HOST = "vllm_ascend.attention.mla_v1:MLAParamProvider"

    @override
    def resolve(self, stock: Stock, host: Any, attn_metadata: dict[str, Any]) -> Any:
        if host.eagle_spec_multiple is not None:  # The batch is uniform: its first request tells.
            width = attn_metadata[host.layer_name].decode.actual_seq_lengths_q[0]
            host = replace(host, eagle_spec_multiple=width)
        return stock(host, attn_metadata)
