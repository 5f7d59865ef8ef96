"""Changes in the process that takes requests. They act only for engines that the plugin serves."""

import functools
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from ascend_spec.options import KEY


@functools.cache
def raise_on_failed_requests() -> None:
    """Without this a stream that fails before its first token ends as if it had succeeded."""
    from vllm.entrypoints.openai.engine.protocol import GenerationError
    from vllm.v1.engine.async_llm import AsyncLLM

    generate = AsyncLLM.generate

    @functools.wraps(generate)
    async def generate_or_raise(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, None]:
        async with aclosing(generate(*args, **kwargs)) as results:
            async for result in results:
                for output in result.outputs:
                    if output.finish_reason == "error" and str(output.stop_reason).startswith(KEY):
                        raise GenerationError(output.stop_reason)
                yield result

    AsyncLLM.generate = generate_or_raise
