"""Runs an engine in this process, built from vLLM's own flags."""

import copy
import itertools
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from prometheus_client import generate_latest
from vllm import EngineArgs, LLMEngine, SamplingParams
from vllm.renderers.hf import parse_chat_messages  # Its own module differs by release.
from vllm.utils.argparse_utils import FlexibleArgumentParser

from ascend_spec.tools import ToolError, one_line
from ascend_spec.tools.acceptance.measure import Reply
from ascend_spec.tools.acceptance.metrics import Snapshot
from ascend_spec.tools.acceptance.prompts import Prompt
from ascend_spec.tools.secrecy import shown_model


def parse_flags(flags: Sequence[str]) -> Any:
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser(usage="see `vllm serve --help`"))
    return EngineArgs.from_cli_args(parser.parse_args(flags))


class EngineSource:
    def __init__(self, args: Any) -> None:
        """Starts the engine from `args`, which are vLLM's `EngineArgs`."""
        self.name, args = shown_model(args.model), copy.copy(args)
        args.disable_log_stats = False
        args.speculative_config = copy.copy(args.speculative_config)  # vLLM adds to it.
        try:
            self.engine = LLMEngine.from_engine_args(args)
        except Exception as error:
            raise ToolError(f"the engine did not start: {one_line(error)}") from error
        self._request_ids = map(str, itertools.count())

    def close(self) -> None:
        self.engine.engine_core.shutdown()

    def snapshot(self) -> Snapshot:
        return Snapshot.parse(generate_latest().decode())

    def generate(self, prompts: Sequence[Prompt], concurrency: int) -> Iterator[Reply]:
        waiting, running = iter(prompts), dict[str, Prompt]()
        first_token_at, steps = dict[str, float](), Counter[str]()
        while True:
            while len(running) < concurrency and (prompt := next(waiting, None)):
                if (request_id := self.submit(prompt)) is None:
                    yield Reply(prompt, is_too_long=True)
                else:
                    running[request_id] = prompt
            if not running:
                return
            for request_id, tokens, finished in self.step():
                started = first_token_at.setdefault(request_id, now := time.perf_counter())
                steps[request_id] += 1
                if finished:
                    yield Reply(running.pop(request_id), tokens, steps[request_id], now - started)

    def step(self) -> list[tuple[str, int, bool]]:
        """Runs a step, and returns (id, tokens so far, done) for each request that got tokens."""
        progress = []
        for output in self.engine.step():
            (completion,) = output.outputs
            if completion.finish_reason == "error":
                raise ToolError(f"the engine failed a request: {completion.stop_reason}")
            progress.append((output.request_id, len(completion.token_ids), output.finished))
        return progress

    def submit(self, prompt: Prompt) -> str | None:
        """Submits a prompt, and returns its request id, or None if a reply has no room."""
        try:
            token_ids = self._token_ids(prompt)
            if len(token_ids) >= self.engine.model_config.max_model_len:
                return None
            request_id, params = next(self._request_ids), SamplingParams(**prompt.sampling)
            self.engine.add_request(request_id, {"prompt_token_ids": token_ids}, params)
        except Exception as error:
            cause = one_line(error)
            raise ToolError(f"the engine refused {prompt.description}: {cause}") from error
        return request_id

    def _token_ids(self, prompt: Prompt) -> list[int]:
        tokenizer = self.engine.get_tokenizer()
        if not getattr(tokenizer, "chat_template", True):
            return list(tokenizer.encode("\n".join(turn["content"] for turn in prompt.messages)))
        messages = copy.deepcopy(prompt.messages)
        if any("tool_calls" in turn for turn in messages):  # Templates take parsed arguments.
            messages = parse_chat_messages(messages, self.engine.model_config, "string")[0]
        settings = {"tools": prompt.tools, "add_generation_prompt": True, "return_dict": False}
        return list(tokenizer.apply_chat_template(messages, **settings))
