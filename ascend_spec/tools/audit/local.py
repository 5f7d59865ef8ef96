"""Runs the known chain through a real engine, and so through the sampler that would serve."""

import itertools
import math
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tqdm import tqdm
from vllm import LLM, SamplingParams

from ascend_spec.ops import reference
from ascend_spec.policy.schedule import AUTO
from ascend_spec.tools import ToolError, one_line
from ascend_spec.tools.audit import chain
from ascend_spec.tools.audit.evidence import FALSE_ALARM_RATE, Evidence
from ascend_spec.tools.audit.findings import Check, Findings, Frequency

# Each check's sampling parameters, and its share of the time.
_DISTRIBUTIONS: dict[str, tuple[dict[str, Any], float]] = {
    "joint distribution": ({}, 0.55),
    "temperature and top-k": ({"temperature": 0.7, "top_k": 2}, 0.15),
    "top-p": ({"top_p": 0.7}, 0.15),
    "mask": ({"allowed_token_ids": list(chain.TOKEN_IDS[1:])}, 0.15),
}
_CONTEXT_LENGTHS = (1, 2, 3)
_LOOKED_UP = "the token that a lookup gives"
_NUM_EVENTS = 1 + sum(len(chain.NAMES) ** (length + 1) for length in _CONTEXT_LENGTHS)
_PASSES, _LOOKUPS = 3, 2  # Where the command leaves them open.
_MAX_REQUESTS, _MAX_TOKENS = 32, 192
_MIN_TOKENS = 1500  # However long they take: fewer would pass nearly any sampler.
# What of a speculative config bears on sampling. The rest describes the user's own drafter.
_SAMPLING_KEYS = ("num_speculative_tokens", "draft_sample", "rejection_sample", "synthetic", "fly")


def audit_installation(
    findings: Findings, speculative: dict[str, Any], additional: dict[str, Any], seconds: float
) -> None:
    with _engine(speculative, additional) as llm:
        findings.subject = _describe(llm)
        for name, (params, share) in tqdm(_DISTRIBUTIONS.items(), desc="auditing", unit="check"):
            evidence, tokens = _gather(llm, params, share, seconds)
            outcome: Any = "biased" if evidence.biased else "ok"
            findings.checks.append(Check(name, outcome, f"{tokens:,} tokens"))
            if not params:
                _tabulate(findings, evidence)
        findings.checks += [_check_greedy(llm), _check_seeds(llm), _check_nan(llm)]
    findings.complete = True


@contextmanager
def _engine(speculative: dict[str, Any], additional: dict[str, Any]) -> Iterator[LLM]:
    kept = {name: value for name, value in speculative.items() if name.startswith(_SAMPLING_KEYS)}
    # These need the user's own models and devices, and choose no sampler.
    kept.pop("num_speculative_tokens_per_batch_size", None)
    additional = {name: value for name, value in additional.items() if name != "enable_flashcomm1"}
    num_spec_tokens = kept.get("num_speculative_tokens", _PASSES)
    if isinstance(options := additional.get("ascend_spec"), dict):
        unrelated = ("drafter_sp", "draft_len_schedule", "on_nan")
        additional["ascend_spec"] = ours = {
            name: value for name, value in options.items() if name not in unrelated
        }
        if options.get("draft_len_schedule") == AUTO and num_spec_tokens > _LOOKUPS:
            ours.setdefault("lookup_drafts", _LOOKUPS)  # It may choose such a shape.
        elif isinstance(count := ours.get("lookup_drafts"), int):
            kept.setdefault("num_speculative_tokens", _PASSES + count)
    with tempfile.TemporaryDirectory() as folder:
        drafter = chain.save_model(Path(folder, "drafter"), chain.DRAFTER, poisoned=False)
        try:
            llm = LLM(
                chain.save_model(Path(folder, "target"), chain.TARGET, poisoned=True),
                speculative_config={
                    "num_speculative_tokens": _PASSES,
                    **kept,
                    "method": "draft_model",
                    "model": drafter,
                },
                additional_config=additional,
                skip_tokenizer_init=True,
                enforce_eager=True,
                max_num_seqs=_MAX_REQUESTS,
                max_model_len=256,
                kv_cache_memory_bytes=128 << 20,
                gpu_memory_utilization=0.05,  # It may share a device with a server.
            )
        except Exception as error:
            raise ToolError(f"the engine did not start: {one_line(error)}") from error
        try:
            yield llm
        finally:
            llm.llm_engine.engine_core.shutdown()


def _describe(llm: LLM) -> str:
    def names(worker: Any) -> str:
        sampler = worker.model_runner.rejection_sampler
        verifier = getattr(sampler, "verifier", None)
        backend = f", {verifier.backend.name} back end" if verifier else ""
        state = getattr(worker, "spec_state", None)
        count = state.plan.lookup_drafts if state else 0
        lookups = f", with {count} looked-up drafts" if count else ""
        return f"Sampler: {type(sampler).__name__}{backend}, on {worker.device.type}{lookups}."

    return str(llm.collective_rpc(names)[0])


def _complete(llm: LLM, starts: list[int], params: list[dict[str, Any]]) -> list[Any]:
    prompts = [{"prompt_token_ids": [start]} for start in starts]
    sampling = [SamplingParams(**request, ignore_eos=True, detokenize=False) for request in params]
    return [result.outputs[0] for result in llm.generate(prompts, sampling, use_tqdm=False)]


def _gather(llm: LLM, params: dict[str, Any], share: float, seconds: float) -> tuple[Evidence, int]:
    """Samples the chain in rounds, and returns the evidence and the number of tokens.

    Rounds are sized to the time left, because devices differ a thousandfold in speed.
    """
    evidence = Evidence(_NUM_EVENTS, FALSE_ALARM_RATE / len(_DISTRIBUTIONS))
    intended, deadline = chain.distributions(**params).tolist(), time.monotonic() + seconds * share
    tokens, least = 0, _MIN_TOKENS * share
    wanted = least
    while wanted >= least:
        began, requests = time.monotonic(), min(max(3, round(wanted / 24)), _MAX_REQUESTS)
        length = min(math.ceil(wanted / requests), _MAX_TOKENS)
        starts = list(itertools.islice(itertools.cycle(chain.TOKEN_IDS), requests))
        outputs = _complete(llm, starts, [{**params, "max_tokens": length}] * requests)
        for start, output in zip(starts, outputs, strict=True):
            _record(evidence, intended, [start, *output.token_ids])
        tokens += requests * length
        now = time.monotonic()
        wanted = requests * length * (deadline - now) / (now - began)
    return evidence, tokens


def _record(evidence: Evidence, intended: list[list[float]], token_ids: list[int]) -> None:
    """Records each token under the last one, two and three before it, which tests them jointly."""
    if not set(token_ids) <= set(chain.TOKEN_IDS):
        evidence.events["a token outside the chain"].record(0.0, True)
        return
    text = "".join(chain.NAMES[chain.TOKEN_IDS.index(token_id)] for token_id in token_ids)
    for end in range(1, len(text)):
        probabilities = intended[chain.NAMES.index(text[end - 1])]
        # A bias towards a looked-up draft could cancel within the short contexts below.
        (looked_up,) = reference.look_up(token_ids[:end], [], 1, window=end)
        its_probability = probabilities[chain.TOKEN_IDS.index(looked_up)]
        evidence.events[_LOOKED_UP].record(its_probability, looked_up == token_ids[end])
        for length in _CONTEXT_LENGTHS[:end]:
            for name, p in zip(chain.NAMES, probabilities, strict=True):
                evidence.events[f"{name} after {text[end - length : end]}"].record(
                    p, name == text[end]
                )


def _tabulate(findings: Findings, evidence: Evidence) -> None:
    names = [f"{token} after {state}" for state in chain.NAMES for token in chain.NAMES]
    seen = {name: evidence.events[name] for name in names if name in evidence.events}
    findings.frequencies = [
        Frequency(name, event.trials, event.intended, event.observed)
        for name, event in seen.items()
    ]
    findings.smallest_visible_bias = max(map(evidence.smallest_visible_bias, seen), default=1.0)


def _check_greedy(llm: LLM) -> Check:
    states = [1]
    for _ in range(8):
        states.append(int(chain.TARGET[states[-1]].argmax()))
    start, *expected = (chain.TOKEN_IDS[state] for state in states)
    (output,) = _complete(llm, [start], [{"temperature": 0, "max_tokens": len(expected)}])
    if list(output.token_ids) == expected:
        return Check("greedy", "ok", "the target's own tokens")
    return Check("greedy", "biased", f"got {list(output.token_ids)}, expected {expected}")


def _check_seeds(llm: LLM) -> Check:
    params = [{"seed": seed, "max_tokens": 24} for seed in (1, 2, 1)]
    first, other, again = (
        output.token_ids for output in _complete(llm, [chain.TOKEN_IDS[0]] * 3, params)
    )
    if first == other:
        return Check("seeds", "biased", "two seeds gave the same tokens")
    if first != again:
        return Check("seeds", "warning", "one seed gave different tokens in different rows")
    return Check("seeds", "ok", "a seed repeats its tokens, and another does not")


def _check_nan(llm: LLM) -> Check:
    """Checks that NaN fails only its own request. It runs last, as it may stop the engine."""
    try:
        starts = [chain.POISON, chain.TOKEN_IDS[0]]
        poisoned, healthy = _complete(llm, starts, [{"max_tokens": 4}] * 2)
    except Exception as error:
        return Check("NaN", "warning", f"it stopped the engine: {one_line(error)}")
    if poisoned.finish_reason != "error":
        return Check("NaN", "warning", "a request with NaN logits got made-up tokens, silently")
    if healthy.finish_reason == "error":
        return Check("NaN", "warning", "it failed a healthy request too")
    return Check("NaN", "ok", "it fails its own request, and no other")
