"""Calls the host's sampler class and the plugin's as the V1 runner does, with no engine."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from vllm.config import VllmConfig
from vllm.v1.core.sched.output import GrammarOutput
from vllm.v1.sample.logits_processor import LogitsProcessors
from vllm.v1.sample.metadata import SamplingMetadata
from vllm.v1.spec_decode.metadata import SpecDecodeMetadata
from vllm_ascend.ascend_config import init_ascend_config
from vllm_ascend.utils import adapt_patch

from ascend_spec.hosts.patching import set_existing_attrs
from ascend_spec.ops.interface import Backend
from ascend_spec.step.verifier import Verifier
from ascend_spec.trial.workloads import Workload

HOST_NEEDS_TRITON = False


def host_sampler(work: Workload) -> Callable[[], Tensor]:
    """Returns a call that runs one step on the host's sampler.

    The host drafts by argmax, and has one exact rule, which stands in for the others.
    """
    plain, logits, drafts = _plain_sampler(), work.logits, work.drafts.clone()
    from vllm.v1.sample.rejection_sampler import RejectionSampler
    from vllm_ascend.sample.rejection_sampler import HAS_TRITON, AscendRejectionSampler

    sampler = AscendRejectionSampler(plain)
    spec, sampling = spec_metadata(drafts), sampling_metadata(work.params, logits)
    if any(prompt for prompt, _ in work.histories):
        if not HAS_TRITON:  # The host's own fallback raises on more than one request with drafts.
            set_existing_attrs(sampler, apply_penalties=RejectionSampler.apply_penalties)
        prompts = [torch.tensor(prompt, dtype=torch.int64) for prompt, _ in work.histories]
        padded = pad_sequence(prompts, batch_first=True, padding_value=logits.shape[1])
        sampling = replace(
            sampling,
            no_penalties=False,
            prompt_token_ids=padded.to(logits.device),
            output_token_ids=[output for _, output in work.histories],
            spec_token_ids=drafts.tolist(),
        )

    def step() -> Tensor:
        for index, draft_logits in enumerate(work.draft_logits or ()):
            drafts[:, index] = draft_logits.argmax(1)
        masked = logits if work.allowed is None else _masked_as_by_the_runner(work)
        return sampler(spec, None, masked, sampling).sampled_token_ids

    return step


def _masked_as_by_the_runner(work: Workload) -> Tensor:
    from vllm.v1.structured_output.utils import apply_grammar_bitmask

    ids, copy = [str(row) for row in range(len(work.params))], work.logits.cpu().float()
    drafts = dict.fromkeys(ids, range(work.drafts.shape[1]))
    step, batch = SimpleNamespace(scheduled_spec_decode_tokens=drafts), SimpleNamespace(req_ids=ids)
    apply_grammar_bitmask(step, GrammarOutput(ids, work.allowed), batch, copy)
    return copy.to(work.logits.device).to(work.logits.dtype)


def plugin_sampler(work: Workload, backend: Backend) -> Callable[[], Tensor]:
    plain, logits, drafts = _plain_sampler(), work.logits, work.drafts.clone()
    from ascend_spec.hosts.v1.sampler import SpecRejectionSampler

    drafter = work.draft_sampler(backend)
    verifier = Verifier(backend, drafter, torch.int32)
    sampler = SpecRejectionSampler(plain, verifier=verifier)
    batch = work.request_batch()
    positions, inputs = work.batch.positions, {"q": work.q, "grammar": work.grammar()}
    spec, sampling = spec_metadata(drafts), sampling_metadata(work.params, logits)
    if drafter is not None:
        drafter.prepare(batch, positions)

    def step() -> Tensor:
        work.draft(drafter, drafts)
        output, _ = sampler.step(spec, logits, sampling, batch, positions, None, **inputs)
        return output.sampled_token_ids

    return step


def spec_metadata(drafts: Tensor) -> SpecDecodeMetadata:
    size, num_drafts = drafts.shape
    rows = torch.arange(size * (num_drafts + 1), dtype=torch.int32, device=drafts.device)
    by_request, ends = rows.view(size, -1), rows[:size] + 1
    return SpecDecodeMetadata(
        draft_token_ids=drafts.flatten(),
        num_draft_tokens=[num_drafts] * size,
        cu_num_draft_tokens=ends * num_drafts,
        cu_num_sampled_tokens=ends * (num_drafts + 1),
        target_logits_indices=by_request[:, :-1].flatten(),
        bonus_logits_indices=by_request[:, -1].contiguous(),
        logits_indices=rows,
    )


def sampling_metadata(params: list[dict[str, Any]], logits: Tensor) -> SamplingMetadata:
    """Builds the metadata for requests that all set the same filters, and have no history."""
    device, greedy = logits.device, params[0]["temperature"] == 0

    def column(name: str, dtype: torch.dtype = torch.float32) -> Tensor | None:
        values = [request[name] for request in params if name in request]
        return torch.tensor(values, dtype=dtype, device=device) if values else None

    def penalties(name: str, off: float) -> Tensor:
        return torch.tensor([request.get(name, off) for request in params], device=device)

    return SamplingMetadata(
        temperature=None if greedy else column("temperature"),
        all_greedy=greedy,
        all_random=not greedy,
        top_p=column("top_p"),
        top_k=column("top_k", torch.int32),
        generators={
            row: torch.Generator(device).manual_seed(request["seed"])
            for row, request in enumerate(params)
            if "seed" in request
        },
        max_num_logprobs=params[0].get("logprobs"),
        no_penalties=True,
        prompt_token_ids=None,
        frequency_penalties=penalties("frequency_penalty", 0.0),
        presence_penalties=penalties("presence_penalty", 0.0),
        repetition_penalties=penalties("repetition_penalty", 1.0),
        output_token_ids=[],
        allowed_token_ids_mask=None,
        bad_words_token_ids={},
        logitsprocs=LogitsProcessors(),
        spec_token_ids=[[] for _ in params],
    )


@cache
def _plain_sampler() -> Any:
    """Returns the host's sampler, after the part of a worker's start-up that samplers rely on."""
    adapt_patch(is_global_patch=True)
    import_module("vllm_ascend.worker.worker")
    adapt_patch()
    init_ascend_config(VllmConfig())
    from vllm_ascend.ops.triton.triton_utils import init_device_properties_triton
    from vllm_ascend.sample.sampler import AscendSampler

    init_device_properties_triton()
    return AscendSampler()
