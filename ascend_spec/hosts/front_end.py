"""Changes in the process that takes requests. They act only for engines that the plugin serves."""

import functools
from collections.abc import AsyncGenerator
from contextlib import aclosing
from pkgutil import resolve_name
from typing import Any

from vllm.outputs import CompletionOutput, RequestOutput
from vllm.sampling_params import SamplingParams
from vllm.v1.engine import EngineCoreOutput, EngineCoreRequest
from vllm.v1.engine.input_processor import InputProcessor

from ascend_spec.hosts.channel import take_at_front_end
from ascend_spec.hosts.door import Door
from ascend_spec.hosts.metrics import Metrics
from ascend_spec.hosts.patching import Stock, override, wrap, write
from ascend_spec.hosts.plan import Plan


class FailureReason(str):
    """The stop reason of a request that the sampler failed."""


@functools.cache
def extend_front_end(error_class: type[Exception], door: type[Door], *mends: type) -> None:
    wrappers: list[Any] = [_Doorkeeper(door), _ReportReader(), _FailureRaiser(error_class)]
    for wrapper in [*wrappers, *(mend() for mend in mends)]:
        wrap(resolve_name(wrapper.HOST), wrapper)


class _Doorkeeper:
    HOST = "vllm.v1.engine.input_processor:InputProcessor"

    def __init__(self, door: type[Door]) -> None:
        self._door = door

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
        if not isinstance(params, SamplingParams) or Plan.of(host.vllm_config) is None:
            return stock(host, request_id, prompt, params, *args, **kwargs)
        door = self._door(host.vllm_config)
        with door.tokenizing(params):
            request: EngineCoreRequest = stock(host, request_id, prompt, params, *args, **kwargs)
        door.admit(request)
        return request


class _ReportReader:
    HOST = "vllm.v1.engine.output_processor:OutputProcessor"

    def __init__(self) -> None:
        self._metrics = Metrics()

    @override
    def process_outputs(
        self, stock: Stock, host: Any, engine_core_outputs: list[Any], *args: Any, **kwargs: Any
    ) -> Any:
        output: EngineCoreOutput
        for output in engine_core_outputs:
            if report := take_at_front_end(output):
                self._metrics.record(report)
                if output.request_id in report.faults:
                    write(output, stop_reason=FailureReason(output.stop_reason))
        return stock(host, engine_core_outputs, *args, **kwargs)


class _FailureRaiser:
    """Without this a stream that fails before its first token ends as if it had succeeded."""

    HOST = "vllm.v1.engine.async_llm:AsyncLLM"

    def __init__(self, error_class: type[Exception]) -> None:
        self._error_class = error_class

    @override
    async def generate(self, stock: Stock, *args: Any, **kwargs: Any) -> AsyncGenerator[Any, None]:
        result: RequestOutput
        output: CompletionOutput
        async with aclosing(stock(*args, **kwargs)) as results:
            async for result in results:
                for output in result.outputs:
                    if isinstance(output.stop_reason, FailureReason):
                        raise self._error_class(str(output.stop_reason))
                yield result
