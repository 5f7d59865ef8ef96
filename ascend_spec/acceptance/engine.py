"""An engine in this process, built from vLLM's own flags."""

import itertools
import time
from collections.abc import Iterator, Sequence
from typing import Any

from prometheus_client import generate_latest
from vllm import EngineArgs, LLMEngine, SamplingParams
from vllm.utils.argparse_utils import FlexibleArgumentParser

from ascend_spec.acceptance.measure import Reply
from ascend_spec.acceptance.metrics import Snapshot
from ascend_spec.acceptance.prompts import Prompt
from ascend_spec.tools import ToolError, one_line


class EngineSource:
    def __init__(self, flags: Sequence[str]) -> None:
        parser = EngineArgs.add_cli_args(FlexibleArgumentParser(usage="see `vllm serve --help`"))
        args = EngineArgs.from_cli_args(parser.parse_args(flags))
        args.disable_log_stats = False
        try:
            self._engine = LLMEngine.from_engine_args(args)
        except Exception as error:
            raise ToolError(f"the engine did not start: {one_line(error)}") from error
        self._request_ids = map(str, itertools.count())

    def close(self) -> None:
        self._engine.engine_core.shutdown()

    def snapshot(self) -> Snapshot:
        return Snapshot.parse(generate_latest().decode())

    def generate(
        self, prompts: Sequence[Prompt], sampling: dict[str, Any], concurrency: int
    ) -> Iterator[Reply]:
        waiting = iter(prompts)
        first_token_at: dict[str, float] = {}
        for prompt in itertools.islice(waiting, concurrency):
            self._submit(prompt, sampling)
        while self._engine.has_unfinished_requests():
            for output in self._engine.step():
                now, (completion,) = time.perf_counter(), output.outputs
                started = first_token_at.setdefault(output.request_id, now)
                if completion.finish_reason == "error":
                    raise ToolError(f"the engine failed a request: {completion.stop_reason}")
                if output.finished:
                    yield Reply(len(completion.token_ids), now - started)
                    for prompt in itertools.islice(waiting, 1):
                        self._submit(prompt, sampling)

    def _submit(self, prompt: Prompt, sampling: dict[str, Any]) -> None:
        tokenizer = self._engine.get_tokenizer()
        try:
            if getattr(tokenizer, "chat_template", True):
                token_ids = tokenizer.apply_chat_template(
                    prompt.messages, add_generation_prompt=True, return_dict=False
                )
            else:
                token_ids = tokenizer.encode(
                    "\n".join(message["content"] for message in prompt.messages)
                )
            params = SamplingParams(**sampling)
            self._engine.add_request(
                next(self._request_ids), {"prompt_token_ids": token_ids}, params
            )
        except Exception as error:
            start = prompt.messages[-1]["content"][:40]
            raise ToolError(
                f"the engine refused the prompt {start!r}: {one_line(error)}"
            ) from error
