"""Binds a grammar from the first token after the reasoning, wherever in a step that ends.

The host looks for the end between steps, and at the wrong tokens if drafts were accepted. Here the
grammar itself looks at each token, and allows all until then.
"""

from typing import Any

from torch import Tensor
from vllm.reasoning import ReasoningParser
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.structured_output.backend_types import StructuredOutputGrammar

from ascend_spec.hosts.patching import Stock, Wrapper, override, set_existing_attrs


class BindsAfterReasoning(Wrapper):
    HOST = StructuredOutputManager

    @override
    def grammar_bitmask(
        self,
        stock: Stock,
        requests: dict[str, Request],
        structured_output_request_ids: list[str],
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Defers a grammar ahead of its request's first token. The host then looks for no end."""
        for request in (requests[request_id] for request_id in structured_output_request_ids):
            if not self.host.should_fill_bitmask(request):
                state, parser = request.structured_output_request, self.host._get_reasoner(request)
                grammar = DeferredGrammar(state.grammar, parser, list(request.all_token_ids))
                set_existing_attrs(state, grammar=grammar, reasoning_ended=True)
        return stock(requests, structured_output_request_ids, *args, **kwargs)


class DeferredGrammar(StructuredOutputGrammar):
    def __init__(self, grammar: Any, reasoner: ReasoningParser, prompt: list[int]) -> None:
        self._grammar, self._reasoner, self._prompt_len = grammar, reasoner, len(prompt)
        self._free_tokens = prompt  # With the reasoning so far.
        self._is_bound, self._num_bound = False, 0

    def accept_tokens(self, request_id: str, tokens: list[int]) -> bool:
        bound = tokens[self._take_reasoning(tokens) :]
        self._num_bound += len(bound)
        return not bound or self._grammar.accept_tokens(request_id, bound)

    def validate_tokens(self, tokens: list[int]) -> list[int]:
        num_free = self._take_reasoning(tokens)
        self.rollback(num_free)
        bound = tokens[num_free:]
        return tokens[:num_free] + (bound and self._grammar.validate_tokens(bound))

    def rollback(self, num_tokens: int) -> None:
        if num_bound := min(num_tokens, self._num_bound):
            self._grammar.rollback(num_bound)
            self._num_bound -= num_bound
        if num_free := num_tokens - num_bound:
            del self._free_tokens[-num_free:]
            self._is_bound = False

    def fill_bitmask(self, bitmask: Tensor, batch_index: int) -> None:
        if self._is_bound:
            self._grammar.fill_bitmask(bitmask, batch_index)
        else:
            bitmask[batch_index].fill_(-1)

    def is_terminated(self) -> bool:
        return self._is_bound and self._grammar.is_terminated()

    def reset(self) -> None:
        self._grammar.reset()
        del self._free_tokens[self._prompt_len :]
        self._is_bound, self._num_bound = False, 0

    def _take_reasoning(self, tokens: list[int]) -> int:
        """Takes the tokens up to the end of the reasoning, and returns how many those are."""
        for count, token in enumerate(tokens):
            if self._is_bound:
                return count
            self._free_tokens.append(token)
            self._is_bound = self._reasoner.is_reasoning_end_streaming(self._free_tokens, [token])
        return len(tokens)
