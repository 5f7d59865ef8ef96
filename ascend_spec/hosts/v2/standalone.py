"""Calls the host's sampler class and the plugin's as the V2 runner does, with no engine."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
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

from ascend_spec.ops.interface import Backend
from ascend_spec.step.faults import nan_rows
from ascend_spec.step.verifier import Verifier
from ascend_spec.trial.workloads import Workload

HOST_NEEDS_TRITON = True
_GPU = "vllm.v1.worker.gpu"


def host_sampler(work: Workload) -> Callable[[], Tensor]:
    """Returns a call that runs one step on the host's sampler.

    The host has no `coupled`, for which its `standard` stands in.
    """
    plain, batch, logits = _plain_sampler(work), _input_batch(work), work.logits
    (size, num_spec_tokens), states = work.drafts.shape, plain.sampling_states
    settings = SimpleNamespace(
        num_speculative_tokens=num_spec_tokens,
        rejection_sample_method="block" if work.batch.method == "block" else "standard",
        enable_adaptive_verification=False,
        fly_entropy_threshold=0.0,
        fly_entropy_top_k=0,
    )
    verifier = import_module(f"{_GPU}.spec_decode.rejection_sampler").RejectionSampler
    sampler, mask = verifier(plain, settings, logits.device), _grammar(work, batch)
    draw = import_module(f"{_GPU}.spec_decode.speculator").gumbel_sample
    _add_requests(plain, work)
    cache = work.q and work.q.logits
    if work.draft_logits is not None:
        cache = logits.new_empty(size, num_spec_tokens, logits.shape[1])
    q = None if cache is None else SimpleNamespace(values=cache, row_mapping=None)
    steps = torch.arange(num_spec_tokens, device=logits.device)

    def step() -> Tensor:
        for index, draft_logits in enumerate(work.draft_logits or ()):
            batch.input_ids.view(size, -1)[:, index + 1] = draw(
                draft_logits,
                batch.idx_mapping,
                states.temperature.gpu,
                states.seeds.gpu,
                work.batch.positions + index,
                apply_temperature=True,
                is_drafting=True,
                logits_cache=cache,
                logits_cache_col=steps[index],
            )
        mask()
        return sampler(logits, batch, q).sampled_token_ids

    return step


def plugin_sampler(work: Workload, backend: Backend) -> Callable[[], Tensor]:
    plain = _plain_sampler(work)
    batch = _input_batch(work)
    size, num_spec_tokens = work.drafts.shape
    from ascend_spec.hosts.v2.sampler import SpecRejectionSampler

    drafter, mask = work.draft_sampler(backend), _grammar(work, batch)
    # Where drafting is not measured, its results are given.
    given: Any = SimpleNamespace(distributions=lambda _: work.q, prepare=_ignore, release=_ignore)
    verifier = Verifier(backend, given if work.q else drafter)
    has_nan = _ignore if work.allowed is None else partial(nan_rows, work.logits)
    sampler = SpecRejectionSampler(plain, verifier, work.batch.method, num_spec_tokens, has_nan)
    _add_requests(plain, work)
    drafts = batch.input_ids.view(size, -1)[:, 1:]
    if drafter is not None:
        sampler(work.logits, batch)  # A step prepares the next one's drafter.

    def step() -> Tensor:
        work.draft(drafter, drafts)
        mask()
        return sampler(work.logits, batch).sampled_token_ids

    return step


def _grammar(work: Workload, batch: Any) -> Callable[[], None]:
    if work.allowed is None:
        return _ignore
    with import_module("vllm_ascend.worker.v2.utils").torch_cuda_wrapper():
        masker = import_module(f"{_GPU}.structured_outputs").StructuredOutputsWorker(
            *work.logits.shape, work.logits.device, work.drafts.shape[1] + 1
        )
    return lambda: masker.apply_grammar_bitmask(work.logits, batch, batch.req_ids, work.allowed)


def _add_requests(sampler: Any, work: Workload) -> None:
    states = sampler.req_states
    for slot, (params, (prompt, output)) in enumerate(
        zip(work.params, work.histories, strict=True)
    ):
        states.prompt_len.np[slot], states.prefill_len.np[slot] = len(prompt), len(prompt + output)
        states.all_token_ids.stage_write(slot, 0, prompt + output)
        sampler.add_request(slot, SamplingParams(**params))
    states.apply_staged_writes()
    sampler.apply_staged_writes()


def _plain_sampler(work: Workload) -> Any:
    config = _start_host()
    size, num_spec_tokens = work.drafts.shape
    rows, vocab = work.logits.shape
    device = work.logits.device
    states = import_module(f"{_GPU}.states").RequestState(
        size, _max_history(work) + num_spec_tokens + 1, rows, num_spec_tokens, vocab, device
    )
    sampler = import_module(f"{_GPU}.sample.sampler").Sampler
    return sampler(config, size, vocab, device, states, num_speculative_tokens=num_spec_tokens + 1)


def _max_history(work: Workload) -> int:
    return max(len(prompt + output) for prompt, output in work.histories)


def _input_batch(work: Workload) -> Any:
    drafts = work.drafts
    host, device = import_module(f"{_GPU}.input_batch"), drafts.device
    size, width = len(drafts), drafts.shape[1] + 1
    batch = host.InputBatch.make_dummy(
        size, size * width, host.InputBuffers(size, size * width, device)
    )
    rows = torch.arange(size * width, device=device)
    return replace(
        batch,
        input_ids=torch.nn.functional.pad(drafts, (1, 0)).flatten(),
        positions=rows % width + _max_history(work),  # In a prefill, drafts are placeholders.
        logits_indices=rows,
        expanded_idx_mapping=rows // width,
        expanded_local_pos=(rows % width).int(),
        cu_num_logits=batch.cu_num_logits * width,
        cu_num_logits_np=np.arange(size + 1, dtype=np.int32) * width,
    )


@cache
def _start_host() -> VllmConfig:
    """Runs the part of a worker's start-up that the samplers rely on, and returns the config.

    That part patches what they import.
    """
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
