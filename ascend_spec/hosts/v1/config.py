"""What this adapter changes while vLLM builds its config."""

import functools
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.engine.input_processor import InputProcessor

from ascend_spec.hosts import traits
from ascend_spec.hosts.front_end import extend_front_end
from ascend_spec.hosts.mends.stop_string_in_draft import StopsAtTheString
from ascend_spec.hosts.patching import Stock, override, wrap, write
from ascend_spec.hosts.plan import Plan, options_of
from ascend_spec.hosts.v1.door import V1Door

if traits.HAS_GENERATION_ERROR_IN_EXCEPTIONS.holds():
    from vllm.exceptions import GenerationError
else:
    from vllm.entrypoints.openai.engine.protocol import GenerationError


def before_host(vllm_config: VllmConfig) -> None:
    options_of(vllm_config)  # A bad option is named before anything else can go wrong.


def after_host(vllm_config: VllmConfig) -> None:
    extend_front_end(GenerationError, V1Door, StopsAtTheString)
    _admit_min_p_and_logit_bias()


@functools.cache
def _admit_min_p_and_logit_bias() -> None:
    wrap(InputProcessor, _AdmittingProcessor())


class _AdmittingProcessor:
    """vLLM refuses both under speculation. That stands wherever the host's sampler is kept."""

    HOST = "vllm.v1.engine.input_processor:InputProcessor"

    @override
    def _validate_params(
        self, stock: Stock, host: InputProcessor, *args: Any, **kwargs: Any
    ) -> None:
        if host.speculative_config and (plan := Plan.of(host.vllm_config)) and plan.serves_sampling:
            write(host, speculative_config=None)  # The processor reads it for that refusal alone.
        stock(host, *args, **kwargs)
