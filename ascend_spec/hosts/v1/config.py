"""Routes an engine's worker, scheduler and front end through this adapter."""

import functools
from typing import Any

from vllm.config import VllmConfig
from vllm.entrypoints.openai.engine.protocol import GenerationError

from ascend_spec.hosts.front_end import extend_front_end
from ascend_spec.hosts.hooks import require_hooks, route_config
from ascend_spec.hosts.plan import checked_schedule
from ascend_spec.hosts.v1.hooks import HOOKS
from ascend_spec.hosts.v1.plan import make_plan

WORKER_MODULE = "ascend_spec.hosts.v1.worker"


def before_host(vllm_config: VllmConfig) -> None:
    checked_schedule(vllm_config)


def after_host(vllm_config: VllmConfig) -> None:
    require_hooks(hook for hook in HOOKS if not hook.in_worker)
    make_plan(vllm_config)
    route_config(vllm_config, WORKER_MODULE, "ascend_spec.hosts.v1.scheduler")
    extend_front_end(GenerationError)
    _admit_min_p_and_logit_bias()


@functools.cache
def _admit_min_p_and_logit_bias() -> None:
    """vLLM refuses both under speculation. That stands wherever the host's sampler is kept."""
    from vllm.v1.engine.input_processor import InputProcessor

    init = InputProcessor.__init__

    @functools.wraps(init)
    def init_admitting(self: Any, vllm_config: VllmConfig, *args: Any, **kwargs: Any) -> None:
        init(self, vllm_config, *args, **kwargs)
        served = str(vllm_config.parallel_config.worker_cls).startswith(WORKER_MODULE)
        if served and make_plan(vllm_config).own_sampler:
            self.speculative_config = None  # The processor reads it for that refusal alone.

    InputProcessor.__init__ = init_admitting
