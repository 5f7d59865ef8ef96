"""Reads and writes the states of a hybrid model's gated delta layers.

A request has K + 1 blocks in a row. A step with drafts leaves the recurrent state after its i-th
token in block i, and the convolution's inputs in the first block, from offset i.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from vllm.v1.attention.backends.gdn_attn import GDNAttentionMetadataBuilder
from vllm_ascend.worker.model_runner_v1 import NPUModelRunner

from ascend_spec.step.kv_blocks import copy_blocks


def delta_groups(runner: NPUModelRunner) -> list[Any]:
    """Returns the runner's attention groups that are of gated delta layers."""
    groups = [group for of_one_cache in runner.attn_groups for group in of_one_cache]
    return [g for g in groups if isinstance(g.get_metadata_builder(), GDNAttentionMetadataBuilder)]


def move_to_first_block(runner: NPUModelRunner, offsets: Mapping[str, int]) -> None:
    """Moves each request's state from this offset to 0."""
    layers = runner.compilation_config.static_forward_context
    shifts = np.array([*offsets.values()])
    for group in delta_groups(runner):
        pairs = []
        for req_id, offset in offsets.items():
            blocks = runner.requests[req_id].block_ids[group.kv_cache_group_id]
            first = runner.mamba_state_idx.get(req_id, 0)  # It advances under prefix caching.
            pairs.append((blocks[first], blocks[first + offset]))
        firsts, lasts = np.transpose(pairs)
        states = [state for name in group.layer_names for state in layers[name].kv_cache]
        # A convolution's is [blocks, taps - 1 + K, channels].
        inputs = [state for state in states if state.ndim == 3]
        copy_blocks(inputs, firsts, firsts, shifts, runner.num_spec_tokens)
        copy_blocks([state for state in states if state.ndim != 3], lasts, firsts)
