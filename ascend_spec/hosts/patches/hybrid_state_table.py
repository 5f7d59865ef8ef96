"""Gives the gated delta kernel one block for each token, whatever the lengths of the drafts.

The kernel indexes its table by token. The host passes K + 1 entries a request, so after one short
draft every later request of the batch reads and writes its neighbour's states.
"""

from typing import Any

import numpy as np
from torch import Tensor
from vllm.v1.attention.backends.gdn_attn import GDNAttentionMetadata
from vllm_ascend.ops.gdn import AscendGatedDeltaNetAttention
from vllm_ascend.ops.gdn_attn_builder import AscendGDNAttentionMetadataBuilder

from ascend_spec.hosts.patching import Stock, override, set_existing_attrs
from ascend_spec.hosts.worker.state import WorkerWrapper
from ascend_spec.sampling.batch import upload


class StateTableByToken(WorkerWrapper):
    HOST = AscendGDNAttentionMetadataBuilder

    def fits(self) -> bool:
        """Leaves out the layers that share this builder and have another kernel, as on 310P."""
        layers = self.host.vllm_config.compilation_config.static_forward_context.values()
        cores = {getattr(type(layer), "_forward_core", None) for layer in layers}
        return AscendGatedDeltaNetAttention._forward_core in cores

    def attach(self) -> None:
        super().attach()
        size = self.host.vllm_config.scheduler_config.max_num_batched_tokens
        # A graph of a shorter draft reads this address at each replay.
        self._by_token = self.host.spec_state_indices_tensor.new_zeros(size)

    @override
    def build(
        self,
        stock: Stock,
        common_prefix_len: int,
        common_attn_metadata: Any,
        num_accepted_tokens: Tensor | None = None,
        num_decode_draft_tokens_cpu: Tensor | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> GDNAttentionMetadata:
        drafts = num_decode_draft_tokens_cpu
        if drafts is not None and drafts.numpy().max() < 1:
            drafts = None  # So the graph for K=0 is captured as its steps run: as plain decodes.
        given = (common_prefix_len, common_attn_metadata, num_accepted_tokens, drafts)
        metadata: GDNAttentionMetadata = stock(*given, *args, **kwargs)
        if drafts is None or (table := metadata.spec_state_indices_tensor) is None:
            return metadata
        counts = drafts.numpy()
        lengths = counts[counts >= 0][: len(table), None] + 1
        if (lengths < table.shape[1]).any():
            entries = upload(np.flatnonzero(np.arange(table.shape[1]) < lengths), table.device)
            self._by_token.zero_()[: len(entries)] = table.flatten()[entries]
            num_tokens = len(entries) if metadata.num_prefills else metadata.num_actual_tokens
            # As one row, since 0.23 goes on to zero the rows that it takes for padding.
            set_existing_attrs(
                metadata, spec_state_indices_tensor=self._by_token[None, :num_tokens]
            )
        return metadata
