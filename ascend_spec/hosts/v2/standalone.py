"""The host's sampler class and the plugin's, called as the runner calls them, with no engine."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm import SamplingParams
from vllm.config import VllmConfig
from vllm_ascend.ascend_config import init_ascend_config
from vllm_ascend.utils import adapt_patch

from ascend_spec.hosts.requests import SeedSource
from ascend_spec.ops.interface import Backend, DraftDistributions, Method
from ascend_spec.step.verifier import Verifier

HOST_NEEDS_TRITON = True
PLUGIN_APPLIES_PENALTIES = False
_GPU = "vllm.v1.worker.gpu"


def host_sampler(
    logits: Tensor,
    drafts: Tensor,
    params: list[dict[str, Any]],
    method: Method,
    q: DraftDistributions | None,
) -> Callable[[], Tensor]:
    """It has no `coupled`, for which its `standard` stands in."""
    plain, batch = _plain_sampler(logits, drafts), _input_batch(drafts)
    settings = SimpleNamespace(
        num_speculative_tokens=drafts.shape[1],
        rejection_sample_method="block" if method == "block" else "standard",
        enable_adaptive_verification=False,
        fly_entropy_threshold=0.0,
        fly_entropy_top_k=0,
    )
    verifier = import_module(f"{_GPU}.spec_decode.rejection_sampler").RejectionSampler
    sampler = verifier(plain, settings, logits.device)
    _add_requests(plain, params)
    draft_logits = q and SimpleNamespace(values=q.logits, row_mapping=None)
    return lambda: sampler(logits, batch, draft_logits).sampled_token_ids


def plugin_sampler(
    logits: Tensor,
    drafts: Tensor,
    params: list[dict[str, Any]],
    method: Method,
    q: DraftDistributions | None,
    backend: Backend,
) -> Callable[[], Tensor]:
    plain, batch = _plain_sampler(logits, drafts), _input_batch(drafts)
    from ascend_spec.hosts.v2.sampler import SpecRejectionSampler

    # Drafting is not measured, so its results are given.
    drafted: Any = SimpleNamespace(distributions=lambda _: q, prepare=_ignore, release=_ignore)
    verifier, depth = Verifier(backend, drafted if q else None), drafts.shape[1]
    sampler = SpecRejectionSampler(plain, verifier, method, depth, SeedSource(0), _ignore)
    _add_requests(plain, params)
    return lambda: sampler(logits, batch).sampled_token_ids


def _add_requests(sampler: Any, params: list[dict[str, Any]]) -> None:
    for slot, request in enumerate(params):
        sampler.add_request(slot, SamplingParams(**request))
    sampler.apply_staged_writes()


def _plain_sampler(logits: Tensor, drafts: Tensor) -> Any:
    config, (size, depth), vocab = _start_host(), drafts.shape, logits.shape[1]
    states = import_module(f"{_GPU}.states").RequestState(
        size, depth + 1, len(logits), depth, vocab, logits.device
    )
    sampler = import_module(f"{_GPU}.sample.sampler").Sampler
    return sampler(config, size, vocab, logits.device, states, num_speculative_tokens=depth + 1)


def _input_batch(drafts: Tensor) -> Any:
    host, device = import_module(f"{_GPU}.input_batch"), drafts.device
    size, width = len(drafts), drafts.shape[1] + 1
    batch = host.InputBatch.make_dummy(
        size, size * width, host.InputBuffers(size, size * width, device)
    )
    rows = torch.arange(size * width, device=device)
    return replace(
        batch,
        input_ids=torch.nn.functional.pad(drafts, (1, 0)).flatten(),
        positions=rows % width,
        logits_indices=rows,
        expanded_idx_mapping=rows // width,
        expanded_local_pos=(rows % width).int(),
        cu_num_logits=batch.cu_num_logits * width,
        cu_num_logits_np=np.arange(size + 1, dtype=np.int32) * width,
    )


@cache
def _start_host() -> VllmConfig:
    """The part of a worker's start-up that the samplers rely on; it patches what they import."""
    adapt_patch(is_global_patch=True)
    import_module("vllm_ascend.worker.worker")
    adapt_patch()
    import_module("vllm_ascend.triton_kernel_overrides").register_triton_kernels()
    config = VllmConfig()
    init_ascend_config(config)
    import_module("vllm_ascend.ops.triton.triton_utils").init_device_properties_triton()
    return config


def _ignore(*args: Any) -> None:
    pass
