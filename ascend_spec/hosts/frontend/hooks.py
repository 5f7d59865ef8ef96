"""Wraps the frontend's classes. The wrappers act only for engines that the plugin serves."""

import asyncio
import functools
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from vllm.config import VllmConfig
from vllm.outputs import CompletionOutput, RequestOutput
from vllm.sampling_params import SamplingParams
from vllm.v1.engine import EngineCoreOutput, EngineCoreRequest
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.core_client import AsyncMPClient, EngineCoreClient, InprocClient, SyncMPClient
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.engine.llm_engine import LLMEngine
from vllm.v1.engine.output_processor import OutputProcessor

from ascend_spec.build import build_id
from ascend_spec.hosts import patches, traits
from ascend_spec.hosts.frontend.metrics import Metrics
from ascend_spec.hosts.log import logger
from ascend_spec.hosts.messages import HANDSHAKE, FrontendReport
from ascend_spec.hosts.patching import Stock, Wrapper, override, set_existing_attrs
from ascend_spec.hosts.planning.plan import Plan
from ascend_spec.hosts.planning.storage import OFF_BECAUSE, store
from ascend_spec.hosts.validation import RequestValidator
from ascend_spec.options import KEY, OFF_SWITCH

if traits.HAS_GENERATION_ERROR_IN_EXCEPTIONS.holds():
    from vllm.exceptions import GenerationError
else:
    from vllm.entrypoints.openai.engine.protocol import GenerationError

_HAS_HANDSHAKE = "ascend_spec_has_handshake"
_metrics = functools.cache(Metrics)  # Prometheus lets a process register each series once.


class FailureReason(str):
    """Marks the stop reason of a request that the plugin failed."""


@functools.cache
def hook_frontend() -> None:
    for wrapper in (_ValidatingInputs, _AsyncEngine, _OfflineClient, _OfflineEngine):
        wrapper(wrapper.HOST).attach()


class _ValidatingInputs(Wrapper):
    HOST = InputProcessor

    @override
    def process_inputs(
        self,
        stock: Stock,
        host: InputProcessor,
        request_id: str,
        prompt: Any,
        params: Any,
        *args: Any,
        **kwargs: Any,
    ) -> EngineCoreRequest:
        if not isinstance(params, SamplingParams) or (plan := Plan.of(host.vllm_config)) is None:
            return stock(host, request_id, prompt, params, *args, **kwargs)
        if plan.serves_sampling and traits.V1_RUNNER.holds():
            # The processor reads this only to refuse min_p and logit_bias, which our sampler has.
            set_existing_attrs(host, speculative_config=None)
        validator = RequestValidator(host.vllm_config, plan)
        with validator.tokenizing(params):
            request: EngineCoreRequest = stock(host, request_id, prompt, params, *args, **kwargs)
        validator.validate(request)
        return request


class _AsyncEngine(Wrapper):
    HOST = AsyncLLM

    @override
    async def get_supported_tasks(self, stock: Stock, host: AsyncLLM) -> Any:
        """Adds the handshake. vLLM calls this as a server starts, and before any request."""
        if _needs_handshake(host):
            client: AsyncMPClient = host.engine_core
            calls = [
                client._call_utility_async(HANDSHAKE, client.client_index, engine=engine)
                for engine in client.core_engines
            ]
            # An engine on a node that runs without the plugin lacks the method.
            answers = await asyncio.gather(*calls, return_exceptions=True)
            _follow_engines(host, dict(zip(client.engine_ranks_managed, answers, strict=True)))
        return await stock(host)

    @override
    async def generate(self, stock: Stock, *args: Any, **kwargs: Any) -> AsyncGenerator[Any, None]:
        """Raises a failure. A stream that has no token yet would end as if it had succeeded."""
        result: RequestOutput
        output: CompletionOutput
        async with aclosing(stock(*args, **kwargs)) as results:
            async for result in results:
                for output in result.outputs:
                    if isinstance(output.stop_reason, FailureReason):
                        raise GenerationError(str(output.stop_reason))
                yield result


class _OfflineClient(Wrapper):
    HOST = EngineCoreClient

    @override
    def make_client(self, stock: Stock, *args: Any, vllm_config: VllmConfig, **kwargs: Any) -> Any:
        """Marks the plan as offline. `LLMEngine` starts its core by this, and no server does."""
        if plan := Plan.of(vllm_config):
            replace(plan, is_offline=True).store_in(vllm_config)
        return stock(*args, vllm_config=vllm_config, **kwargs)


class _OfflineEngine(Wrapper):
    HOST = LLMEngine

    @override
    def get_supported_tasks(self, stock: Stock, host: LLMEngine) -> Any:
        """Adds the handshake. vLLM calls this as `LLM` starts, and before any request."""
        if _needs_handshake(host):
            client: SyncMPClient = host.engine_core
            if isinstance(host.engine_core, InprocClient):
                _follow_engines(host, {0: getattr(host.engine_core.engine_core, HANDSHAKE)(0)})
            else:
                _follow_engines(host, {0: client.call_utility(HANDSHAKE, 0)})
        return stock(host)


def _needs_handshake(frontend: AsyncLLM) -> bool:
    return not hasattr(frontend, _HAS_HANDSHAKE) and Plan.of(frontend.vllm_config) is not None


def _follow_engines(frontend: AsyncLLM, answers: Mapping[int, Any]) -> None:
    """Brings the frontend's plan in line with what its engines settled, and sets the gauges."""
    config = frontend.vllm_config
    if hasattr(frontend, _HAS_HANDSHAKE) or (plan := Plan.of(config)) is None:
        return  # A concurrent request came first.
    setattr(frontend, _HAS_HANDSHAKE, True)
    if any(answers.values()):  # If all have stepped aside, each has logged its one warning.
        _name_unlike_engines(answers)
    statuses: list[Any] = [answer for answer in answers.values() if isinstance(answer, dict)]
    if not statuses:
        store(config, OFF_BECAUSE, "its engines run as the stock host")
        return
    if sum(status["backend"] != "host" for status in statuses) < len(answers):
        replace(plan, serves_sampling=False).store_in(config)
    for status in statuses:
        _metrics().show(status)
    _ReportReader(frontend.output_processor).attach()
    patches.apply("frontend", plan, [frontend.output_processor])


def _name_unlike_engines(answers: Mapping[int, Any]) -> None:
    for engine, answer in answers.items():
        if not isinstance(answer, dict):
            cause, finding = "no_plugin", "runs without the plugin"
        elif (build := answer.get("build", "an earlier one")) != build_id():
            cause, finding = "other_build", f"has the build {build}, and this frontend {build_id()}"
        else:
            continue
        _metrics().show_difference(str(engine), cause)
        logger.warning(
            "%s: engine %d %s, so a seed's text may depend on the engine that serves it. Install "
            "one build on every node, and see that node's log and its %s.",
            *(KEY, engine, finding, OFF_SWITCH),
        )


class _ReportReader(Wrapper):
    HOST = OutputProcessor

    @override
    def process_outputs(
        self, stock: Stock, engine_core_outputs: list[Any], *args: Any, **kwargs: Any
    ) -> Any:
        output: EngineCoreOutput
        for output in engine_core_outputs:
            if report := FrontendReport.take_from(output):
                _metrics().record(report)
                if report.fault:
                    set_existing_attrs(output, stop_reason=FailureReason(output.stop_reason))
        return stock(engine_core_outputs, *args, **kwargs)
