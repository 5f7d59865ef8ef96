"""A KV connector for two servers on one machine, which schedules as Mooncake's does.

The prefill side keeps a finished request's blocks until it has written them to a file. The decode
side claims the whole prompt, receives it between steps, and then computes its last token again.
"""

from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
)
from vllm.v1.request import RequestStatus


@dataclass
class Transfers(KVConnectorMetadata):
    """By request: the file, and the blocks."""

    to_send: dict = field(default_factory=dict)
    to_receive: dict = field(default_factory=dict)


class FileConnector(KVConnectorBase_V1):
    def __init__(self, vllm_config, role, kv_cache_config):
        super().__init__(vllm_config, role, kv_cache_config)
        self._folder = Path(vllm_config.kv_transfer_config.get_from_extra_config("folder", None))
        self._planned, self._under_way = Transfers(), Transfers()

    # The scheduler's side.

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        is_remote = bool((request.kv_transfer_params or {}).get("file"))
        return (request.num_prompt_tokens - num_computed_tokens) * is_remote, is_remote

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        if num_external_tokens:
            (block_ids,) = blocks.get_block_ids()
            file = request.kv_transfer_params.pop("file")
            self._planned.to_receive[request.request_id] = file, block_ids

    def request_finished(self, request, block_ids):
        is_prefill = (request.kv_transfer_params or {}).get("do_remote_decode")
        if not (is_prefill and request.status == RequestStatus.FINISHED_LENGTH_CAPPED):
            return False, None
        self._planned.to_send[request.request_id] = request.request_id, block_ids
        return True, {"file": request.request_id}

    def build_connector_meta(self, scheduler_output):
        planned, self._planned = self._planned, Transfers()
        return planned

    # The worker's side.

    def register_kv_caches(self, kv_caches):
        self._caches = tree_leaves([kv_caches[layer] for layer in sorted(kv_caches)])

    def start_load_kv(self, forward_context, **kwargs):
        planned = self._get_connector_metadata()
        self._under_way.to_send |= planned.to_send
        self._under_way.to_receive |= planned.to_receive

    def get_finished(self, finished_req_ids):
        sending, receiving = self._under_way.to_send, self._under_way.to_receive
        for file, blocks in sending.values():
            torch.save([cache[blocks] for cache in self._caches], self._folder / "partial")
            (self._folder / "partial").rename(self._folder / file)
        received = {name for name, (file, _) in receiving.items() if (self._folder / file).exists()}
        for file, blocks in map(receiving.pop, received):
            for cache, pages in zip(self._caches, torch.load(self._folder / file), strict=True):
                count = min(len(blocks), len(pages))
                cache[blocks[:count]] = pages[:count]
        self._under_way.to_send = {}
        return set(sending), received

    def wait_for_layer_load(self, layer_name):
        pass

    def save_kv_layer(self, *args, **kwargs):
        pass

    def wait_for_save(self):
        pass
