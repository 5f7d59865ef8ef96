"""Ends a reply at its stop string, by giving the detokenizer a step's tokens one at a time.

On the stock host, the tokens accepted after the string stay in the ids, logprobs and usage. With
several strings the text can be wrong too, as it takes the first in the list and not in the text.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from vllm.v1.engine import EngineCoreOutput, FinishReason
from vllm.v1.engine.output_processor import OutputProcessor, RequestState

from ascend_spec.hosts.patching import Stock, Wrapper, override, set_existing_attrs


class StopsAtTheString(Wrapper):
    HOST = OutputProcessor

    @override
    def process_outputs(
        self, stock: Stock, engine_core_outputs: list[Any], *args: Any, **kwargs: Any
    ) -> Any:
        output: EngineCoreOutput
        with ExitStack() as stack:
            for output in engine_core_outputs:
                state: RequestState | None = self.host.request_states.get(output.request_id)
                detokenizer = state and state.detokenizer
                if len(output.new_token_ids) > 1 and getattr(detokenizer, "stop", None):
                    found = _read_up_to_a_stop(detokenizer, output)
                    stack.enter_context(_already_updated(detokenizer, found))
            return stock(engine_core_outputs, *args, **kwargs)


def _read_up_to_a_stop(detokenizer: Any, output: EngineCoreOutput) -> str | None:
    """Cuts `output` after the token that completes a stop string, and returns that string."""
    token_ids = output.new_token_ids
    for count, token_id in enumerate(token_ids, start=1):
        is_stop_token = count == len(token_ids) and output.finish_reason == FinishReason.STOP
        if found := detokenizer.update([token_id], is_stop_token):
            set_existing_attrs(output, new_token_ids=token_ids[:count])
            if output.new_logprobs is not None:
                set_existing_attrs(output, new_logprobs=output.new_logprobs.slice_request(0, count))
            if (experts := output.routed_experts) is not None:
                set_existing_attrs(
                    output, routed_experts=experts[: len(experts) - len(token_ids) + count]
                )
            return str(found)
    return None


@contextmanager
def _already_updated(detokenizer: Any, found: str | None) -> Iterator[None]:
    set_existing_attrs(detokenizer, update=lambda *_: found)
    try:
        yield
    finally:
        del detokenizer.update
