"""Validates a request before it reaches a batch, where a bad value would stop the engine.

What has an equivalent that the engine can hold is replaced by it. The rest is refused by name.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NoReturn

import msgspec
from vllm.config import ModelConfig, VllmConfig
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams
from vllm.v1.request import Request

from ascend_spec.hosts import traits
from ascend_spec.hosts.patching import set_existing_attrs
from ascend_spec.hosts.planning.plan import Plan

# Beyond it a factor or a bias changes no choice, and fp32 arithmetic with it could give NaN.
_HUGE = 1e30
# The V2 runner keeps these lists in tables, whose module a frontend cannot import. A test compares.
V2_TABLE_WIDTHS = {"allowed_token_ids": 1024, "logit_bias": 1024, "stop_token_ids": 128}


def refuse(field: str, reason: str) -> NoReturn:
    """Raises the error that a server answers with 400."""
    raise VLLMValidationError(f"{field} {reason}.", parameter=field)


class RequestValidator:
    def __init__(self, vllm_config: VllmConfig, plan: Plan) -> None:
        model: ModelConfig = vllm_config.model_config
        self._model, self._has_connector = model, vllm_config.kv_transfer_config is not None
        self._ignores_budgets = traits.IGNORES_THINKING_BUDGETS.holds() and not plan.serves_sampling

    @contextmanager
    def tokenizing(self, params: SamplingParams) -> Iterator[None]:
        """Names the field at fault in an error of the host's own work on a request's text."""
        _check_it_can_be_sent("bad_words", params.bad_words)
        _check_it_can_be_sent("structured_outputs", params.structured_outputs)
        try:
            yield
        except IndexError:
            if params.bad_words:
                refuse("bad_words", "has a word without tokens, such as one of white space")
            raise
        except KeyError as key:
            if params.structured_outputs:
                refuse("structured_outputs", f"lacks the key {key}")
            raise

    def validate(self, request: Request) -> None:
        """Refuses the request or fits its parameters. An `EngineCoreRequest` serves as well."""
        params = request.sampling_params
        # The placeholders of media may lie past the vocabulary.
        if request.prompt_embeds is None and not request.mm_features:
            self._check_token_ids("prompt", request.prompt_token_ids)
        prompt = request.prompt_token_ids or request.prompt_embeds
        self._check(params, len(prompt))
        self._fit(params, len(prompt))
        for field in params.__struct_fields__:
            _check_it_can_be_sent(field, getattr(params, field))

    def _check(self, params: SamplingParams, prompt_len: int) -> None:
        # The n sequences of a request take consecutive seeds.
        seed, seeds = params.seed, range(-(2**63), 2**64 if traits.V1_RUNNER.holds() else 2**63)
        if seed is not None and not seeds.start <= seed <= seeds.stop - params.n:
            refuse("seed", f"must be from {seeds.start} to {seeds.stop - params.n}")
        if math.isnan(params.repetition_penalty):
            refuse("repetition_penalty", "cannot be NaN")
        if any(map(math.isnan, (params.logit_bias or {}).values())):
            refuse("logit_bias", "cannot hold NaN")
        transfer = (params.extra_args or {}).get("kv_transfer_params")
        is_read = self._has_connector or traits.V2_RUNNER.holds()
        if transfer and not isinstance(transfer, dict) and is_read:
            refuse("kv_transfer_params", "must be an object")
        self._check_token_ids("allowed_token_ids", params.allowed_token_ids or ())
        words = params.bad_words_token_ids or ()
        self._check_token_ids("bad_words", (token for word in words for token in word))
        vocab = self._model.get_vocab_size()
        for field in ("logprobs", "prompt_logprobs"):
            if (getattr(params, field) or 0) > vocab:
                refuse(field, f"may be {vocab} at most, the size of the vocabulary")
        if traits.V2_RUNNER.holds():
            _check_table_widths(params)
        if traits.V1_RUNNER.holds() and self._model.enable_return_routed_experts:  # noqa: SIM102
            if not 0 <= params.routed_experts_prompt_start < prompt_len:
                refuse("routed_experts_prompt_start", f"must be from 0 to {prompt_len - 1}")
        if params.thinking_token_budget is not None and self._ignores_budgets:
            refuse("thinking_token_budget", "needs the plugin's sampler, and the host's is in use")

    def _fit(self, params: SamplingParams, prompt_len: int) -> None:
        vocab, context = self._model.get_vocab_size(), self._model.max_model_len
        set_existing_attrs(
            params,
            max_tokens=min(params.max_tokens, context),
            # Before 0.29 a request that is short of min_tokens runs past the context limit.
            min_tokens=min(params.min_tokens, max(context - prompt_len, 0)),
            top_k=min(params.top_k, vocab),
            temperature=min(params.temperature, _HUGE),
            repetition_penalty=min(max(params.repetition_penalty, 1 / _HUGE), _HUGE),
            # No other id is ever drawn.
            stop_token_ids=[token for token in params.stop_token_ids if 0 <= token < vocab],
            _all_stop_token_ids={
                token for token in params.all_stop_token_ids if 0 <= token < vocab
            },
        )
        if biases := params.logit_bias:
            bounded = {token: min(bias, _HUGE) for token, bias in biases.items()}
            set_existing_attrs(params, logit_bias=bounded)

    def _check_token_ids(self, field: str, token_ids: Iterable[int]) -> None:
        vocab, distinct = self._model.get_vocab_size(), set(token_ids)
        if distinct and not (min(distinct) >= 0 and max(distinct) < vocab):
            refuse(field, f"must have token ids from 0 to {vocab - 1}, the model's vocabulary")


def _check_table_widths(params: SamplingParams) -> None:
    for field in ("allowed_token_ids", "logit_bias"):
        if len(getattr(params, field) or ()) > V2_TABLE_WIDTHS[field]:
            refuse(field, f"may have {V2_TABLE_WIDTHS[field]} entries at most")
    most = V2_TABLE_WIDTHS["stop_token_ids"]
    if params.min_tokens and len(params.all_stop_token_ids) > most:
        refuse("stop_token_ids", f"may have {most} entries with min_tokens, counting EOS")


def _check_it_can_be_sent(field: str, value: object) -> None:
    try:
        msgspec.msgpack.encode(value, enc_hook=lambda _: None)  # The host has its own hooks.
    except (OverflowError, UnicodeError, RecursionError) as error:
        refuse(field, f"cannot be sent to the engine: {error}")
