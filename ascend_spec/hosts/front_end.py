"""Changes in the process that takes requests. They act only for engines that the plugin serves."""

import functools
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from prometheus_client import Counter

from ascend_spec.hosts.faults import CAUSES
from ascend_spec.options import KEY


@functools.cache
def extend_front_end(error_class: type[Exception]) -> None:
    _raise_on_failed_requests(error_class)
    _count_faults()


def _raise_on_failed_requests(error_class: type[Exception]) -> None:
    """Without this a stream that fails before its first token ends as if it had succeeded."""
    from vllm.v1.engine.async_llm import AsyncLLM

    generate = AsyncLLM.generate

    @functools.wraps(generate)
    async def generate_or_raise(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, None]:
        async with aclosing(generate(*args, **kwargs)) as results:
            async for result in results:
                for output in result.outputs:
                    if output.finish_reason == "error" and str(output.stop_reason).startswith(KEY):
                        raise error_class(output.stop_reason)
                yield result

    AsyncLLM.generate = generate_or_raise


def _count_faults() -> None:
    from vllm.v1.engine.output_processor import OutputProcessor

    failed = Counter(f"{KEY}:failed_requests", "Requests that the sampler ended.", ["cause"])
    by_reason = {f"{KEY}: {text}": failed.labels(own.name.lower()) for own, text in CAUSES.items()}
    nan_drafts = Counter(f"{KEY}:nan_drafts", "Drafts that held NaN.")
    process = OutputProcessor.process_outputs

    @functools.wraps(process)
    def count_and_process(
        self: Any, engine_core_outputs: list[Any], *args: Any, **kwargs: Any
    ) -> Any:
        for output in engine_core_outputs:
            if output.num_nans_in_logits < 0:
                nan_drafts.inc(-output.num_nans_in_logits)
            if not output.new_token_ids and output.stop_reason in by_reason:
                by_reason[output.stop_reason].inc()
        return process(self, engine_core_outputs, *args, **kwargs)

    OutputProcessor.process_outputs = count_and_process
