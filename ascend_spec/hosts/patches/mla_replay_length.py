"""Replays a full graph of MLA with the queries of the step's own draft length.

The host captures a graph for each length of a schedule, and then assumes the longest.
"""

from dataclasses import replace
from typing import Any

from vllm_ascend.attention.mla_v1 import MLAParamProvider

from ascend_spec.hosts.patching import Stock, Wrapper, override


class AtTheStepsLength(Wrapper):
    HOST = MLAParamProvider

    @override
    def resolve(self, stock: Stock, host: MLAParamProvider, attn_metadata: dict[str, Any]) -> Any:
        if host.eagle_spec_multiple is not None:  # The batch is uniform: its first request tells.
            rows_per_req = attn_metadata[host.layer_name].decode.actual_seq_lengths_q[0]
            host = replace(host, eagle_spec_multiple=rows_per_req)
        return stock(host, attn_metadata)
