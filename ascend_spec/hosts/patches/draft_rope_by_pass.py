"""Gives each pass of an MLA drafter the rotary angles of its own positions.

The host builds the metadata of all passes before the first one runs, and writes their angles to one
buffer, so that the last pass's replace the others'. Sparse attention writes only the first pass's
there, but its graphs read that buffer in every pass.
"""

from typing import Any

import torch
from torch import Tensor
from vllm_ascend.attention.mla_v1 import AscendMLAMetadataBuilder
from vllm_ascend.attention.sfa_v1 import AscendSFAMetadataBuilder
from vllm_ascend.spec_decode.llm_base_proposer import AscendSpecDecodeBaseProposer

from ascend_spec.hosts.patching import Stock, Wrapper, override, set_existing_attrs
from ascend_spec.hosts.worker.state import WorkerWrapper


class RopeByPass(WorkerWrapper):
    HOST = AscendSpecDecodeBaseProposer

    def fits(self) -> bool:
        has_later_passes = self.host.num_speculative_tokens > 1 and not self.host.parallel_drafting
        return has_later_passes and bool(self._builders())

    def attach(self) -> None:
        for builder in self._builders():
            _OwnAngles(builder, self.host.slot_mapping_group).attach()

    def _builders(self) -> list[Any]:
        kinds = [AscendMLAMetadataBuilder]
        if self.host.use_cuda_graph:
            kinds.append(AscendSFAMetadataBuilder)
        builders = (group.get_metadata_builder() for group in self.host.draft_attn_groups)
        return [builder for builder in builders if isinstance(builder, tuple(kinds))]


class _OwnAngles(Wrapper):
    HOST = AscendMLAMetadataBuilder

    def __init__(self, builder: Any, slot_mappings: list[Tensor]) -> None:
        super().__init__(builder)
        # A capture does not name its pass, but each pass has a slot mapping of its own.
        self._passes = {slots.data_ptr(): index for index, slots in enumerate(slot_mappings)}
        self._max_num_tokens = len(slot_mappings[0])
        self._buffers: list[tuple[Tensor, Tensor]] = []  # A graph reads these at each replay.

    @override
    def build(
        self, stock: Stock, common_prefix_len: int, common_attn_metadata: Any, *args: Any, **kw: Any
    ) -> Any:
        metadata = stock(common_prefix_len, common_attn_metadata, *args, **kw)
        return self._moved(metadata, common_attn_metadata.slot_mapping)

    @override
    def build_for_drafting(
        self, stock: Stock, common_attn_metadata: Any, *args: Any, **kw: Any
    ) -> Any:
        metadata = stock(common_attn_metadata, *args, **kw)
        return self._moved(metadata, common_attn_metadata.slot_mapping)

    def _moved(self, metadata: Any, slots: Tensor) -> Any:
        holder = getattr(metadata, "decode", metadata)  # MLA's prefills have their own angles.
        index = self._passes.get(slots.data_ptr())
        if index is None or holder is None or holder.cos is None:
            return metadata
        if not self._buffers:
            shape = (self._max_num_tokens, *holder.cos.shape[1:])
            zeros = holder.cos.new_zeros(shape)
            self._buffers = [(torch.ones_like(zeros), zeros.clone()) for _ in self._passes]
        cos, sin = (buffer[: len(holder.cos)] for buffer in self._buffers[index])
        if holder.cos.data_ptr() != cos.data_ptr():  # One of MLA's methods calls the other.
            set_existing_attrs(holder, cos=cos.copy_(holder.cos), sin=sin.copy_(holder.sin))
        return metadata
