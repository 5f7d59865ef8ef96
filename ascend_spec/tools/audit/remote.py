"""Holds a live server's sampled tokens against the logprobs that it reports for them."""

import itertools
import math
from collections.abc import Callable, Iterable
from multiprocessing.pool import ThreadPool
from typing import Any

from tqdm import tqdm

from ascend_spec import emulator
from ascend_spec.tools import ToolError
from ascend_spec.tools.audit.evidence import Evidence
from ascend_spec.tools.audit.findings import Check, Findings, Frequency
from ascend_spec.tools.client import Client, TargetGaveNan
from ascend_spec.tools.secrecy import shown_model

RANKS = ("the likeliest token", "the second likeliest")
LIMITS = (
    "This compares the server with its own logprobs. It sees a lax acceptance rule; it cannot see "
    "wrong logits, errors in filters or penalties, or a bias that leaves these two ranks alone."
)
_PROMPTS = ("Once upon a time", "The best way to", "In my opinion,", "Here is a list of")
_LENGTH, _TOP = 48, 5
# Every parameter is spelled out, so that the model's generation_config cannot change one.
_PLAIN_SAMPLING = {
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": -1,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "frequency_penalty": 0.0,
    "presence_penalty": 0.0,
    "ignore_eos": True,
    "logprobs": _TOP,
    "return_tokens_as_token_ids": True,
    "max_tokens": _LENGTH,
}


def audit_server(
    findings: Findings,
    client: Client,
    tokens: int,
    concurrency: int,
    is_enough: Callable[[], bool] = lambda: False,  # Ends it early. The test allows for that.
) -> int:
    """Fills `findings`, and returns the number of requests that ended on NaN."""
    metrics = client.metrics()
    findings.emulated = emulator.METRIC in metrics
    if "vllm:spec_decode_num_drafts" not in metrics:
        raise ToolError(f"{client.address} does not speculate, so there is no verifier to audit.")
    findings.subject = f"Server: {client.address}, model {shown_model(client.model)}."
    findings.notes.append(LIMITS)
    prompts = list(itertools.islice(itertools.cycle(_PROMPTS), math.ceil(tokens / _LENGTH)))
    evidence, nan_requests = Evidence(len(RANKS)), 0
    try:
        with ThreadPool(concurrency) as pool:
            replies = pool.imap(lambda p: [] if is_enough() else _sample(client, p), prompts)
            for reply in tqdm(replies, total=len(prompts), desc="sampling", unit="request"):
                nan_requests += reply is None
                for chosen, top in reply or ():
                    record(evidence, chosen, top)
    finally:
        _conclude(findings, evidence)
    if nan_requests:
        findings.notes.append(f"The target model's logits held NaN in {nan_requests} requests.")
    if not (evidence.events or nan_requests):
        raise ToolError(f"{client.address} returned no logprobs to test.")
    findings.complete = True
    return nan_requests


def record(evidence: Evidence, chosen: float, top: Iterable[float]) -> None:
    """Records a sampled token's logprob against the top logprobs at its position.

    Tokens of one logprob form one event, so that the order of ties does not matter.
    """
    ranked = sorted(top, reverse=True)[:_TOP]
    # The last level may go on beyond the list.
    for name, level in zip(RANKS, sorted(set(ranked), reverse=True)[:-1], strict=False):
        # Rounding may report a near-certain token as certain.
        probability = min(max(ranked.count(level) * math.exp(level), 1e-6), 1 - 1e-6)
        evidence.events[name].record(probability, chosen == level)


def _sample(client: Client, prompt: str) -> list[tuple[float, list[float]]] | None:
    try:
        reply: Any = client.post("/v1/completions", {"prompt": prompt, **_PLAIN_SAMPLING})
    except TargetGaveNan:
        return None
    try:
        logprobs = reply["choices"][0]["logprobs"]
        tops = [list(top.values()) for top in logprobs["top_logprobs"]]
        pairs = list(zip(logprobs["token_logprobs"], tops, strict=True))
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        raise ToolError(f"{client.address} returned no logprobs to test.") from error
    if any(max(top) > 0 or sum(map(math.exp, top)) > 1.001 for top in tops):
        raise ToolError(
            f"{client.address} reports logits. Serve with --logprobs-mode raw_logprobs."
        )
    return pairs


def _conclude(findings: Findings, evidence: Evidence) -> None:
    if evidence.events:
        events = evidence.events.items()
        findings.frequencies = [
            Frequency(name, event.trials, event.intended, event.observed) for name, event in events
        ]
        findings.smallest_visible_bias = evidence.smallest_visible_bias(RANKS[0])
        detail = f"{evidence.events[RANKS[0]].trials:,} tokens"
        findings.checks.append(
            Check("sampled ranks", "biased" if evidence.biased else "ok", detail)
        )
