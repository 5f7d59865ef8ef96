"""Makes the step's requests from the host's sampling metadata, for a caller with no engine."""

from typing import Any

import torch
from vllm.v1.sample.logits_processor import (
    LogitBiasLogitsProcessor,
    MinPLogitsProcessor,
    MinTokensLogitsProcessor,
)
from vllm.v1.sample.metadata import SamplingMetadata

from ascend_spec.step.requests import Request


def requests_in(metadata: SamplingMetadata, size: int, device: torch.device) -> list[Request]:
    """Returns the requests. It reads tensors on the CPU, and advances each one's generator."""
    seeds = torch.randint(2**62, (size,), device=device).tolist()
    for row, generator in metadata.generators.items():
        seeds[row] = int(torch.randint(2**62, (), generator=generator, device=generator.device))
    fields: list[dict[str, Any]] = [{"seed": seed, "temperature": 0.0} for seed in seeds]

    def fill(name: str, values: Any) -> None:
        listed = values.tolist() if isinstance(values, torch.Tensor) else values or ()
        for request, value in zip(fields, listed, strict=False):
            request[name] = value

    if not metadata.all_greedy:
        fill("temperature", metadata.temperature)
    fill("top_k", metadata.top_k)
    fill("top_p", metadata.top_p)
    fill("output_token_ids", metadata.output_token_ids)
    if not metadata.no_penalties:
        fill("prompt_token_ids", metadata.prompt_token_ids)
        fill("repetition_penalty", metadata.repetition_penalties)
        fill("frequency_penalty", metadata.frequency_penalties)
        fill("presence_penalty", metadata.presence_penalties)
    if (masks := metadata.allowed_token_ids_mask) is not None:
        allowed = [(~mask).nonzero()[:, 0].tolist() if mask.any() else None for mask in masks.cpu()]
        fill("allowed_token_ids", allowed)
    for row, words in metadata.bad_words_token_ids.items():
        fields[row]["bad_words"] = words
    for processor in metadata.logitsprocs.all:
        if isinstance(processor, MinPLogitsProcessor):
            fill("min_p", processor.min_p_cpu.tolist())
        elif isinstance(processor, LogitBiasLogitsProcessor):
            for row, bias in processor.biases.items():
                fields[row]["logit_bias"] = bias
        elif isinstance(processor, MinTokensLogitsProcessor):
            for row, (least, output, stops) in processor.min_toks.items():
                fields[row].update(min_tokens=least, output_token_ids=output, stop_token_ids=stops)
        else:
            raise ValueError(f"sampling_metadata: {type(processor).__name__} cannot see drafts")
    if (budgets := metadata.thinking_budget_state_holder) and budgets.has_tracked_requests():
        raise ValueError("sampling_metadata: a thinking budget cannot be applied to drafts")
    return [Request(id=str(row), **request) for row, request in enumerate(fields)]
