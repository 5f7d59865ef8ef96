"""Ends an outlines grammar at its end-of-sequence token, and nowhere else.

The host ends it the second time that it is asked about a full match. With drafts it is asked for
each row, so the mask comes off early and the reply goes on unbound.
"""

from typing import Any

from torch import Tensor
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.structured_output.backend_types import StructuredOutputGrammar

from ascend_spec.hosts.patching import Stock, Wrapper, override


class EndsOutlinesAtEos(Wrapper):
    HOST = StructuredOutputManager

    @override
    def _create_grammar(self, stock: Stock, request: Request) -> StructuredOutputGrammar:
        grammar = stock(request)
        if type(grammar).__name__ != "OutlinesGrammar":  # Importing it would load outlines.
            return grammar
        return _GrammarUpToEos(grammar, self.host.tokenizer.eos_token_id)


class _GrammarUpToEos(StructuredOutputGrammar):
    """Keeps that token, and all after it, from outlines, which allows it but cannot take it."""

    def __init__(self, grammar: Any, eos_token_id: int) -> None:
        self._grammar, self._eos = grammar, eos_token_id
        self._num_from_eos = 0

    def accept_tokens(self, request_id: str, tokens: list[int]) -> bool:
        if not self._num_from_eos:
            end = self._end_of(tokens)
            if len(self.validate_tokens(tokens)) < min(end + 1, len(tokens)):
                return False
            self._advance(tokens[:end])
            tokens = tokens[end:]
        self._num_from_eos += len(tokens)
        return True

    def validate_tokens(self, tokens: list[int]) -> list[int]:
        if self._num_from_eos:
            return []
        end = self._end_of(tokens)
        valid: list[int] = self._grammar.validate_tokens(tokens[:end])
        if len(valid) == end < len(tokens):
            self._advance(valid)
            is_a_match = self._grammar.guide.is_finished()
            self._grammar.guide.rollback_state(end)
            return tokens[: end + 1] if is_a_match else valid
        return valid

    def rollback(self, num_tokens: int) -> None:
        from_eos = min(num_tokens, self._num_from_eos)
        self._num_from_eos -= from_eos
        self._grammar.guide.rollback_state(num_tokens - from_eos)

    def fill_bitmask(self, bitmask: Tensor, batch_index: int) -> None:
        self._grammar.fill_bitmask(bitmask, batch_index)

    def is_terminated(self) -> bool:
        return self._num_from_eos > 0

    def reset(self) -> None:
        self._grammar.reset()
        self._num_from_eos = 0

    def _advance(self, tokens: list[int]) -> None:
        for token in tokens:  # 0.30's `accept_tokens` would drop those that extend a match.
            self._grammar.guide.advance(token)

    def _end_of(self, tokens: list[int]) -> int:
        return tokens.index(self._eos) if self._eos in tokens else len(tokens)
