"""Routes an engine's worker, scheduler and front end through this adapter."""

import functools
from collections.abc import Callable
from typing import Any

from vllm.config import VllmConfig

from ascend_spec.hosts.front_end import raise_on_failed_requests
from ascend_spec.hosts.hooks import extension_name, require_hooks
from ascend_spec.hosts.v1.hooks import HOOKS
from ascend_spec.hosts.v1.plan import make_plan

WORKER_MODULE = "ascend_spec.hosts.v1.worker"
SCHEDULER_MODULE = "ascend_spec.hosts.scheduler"


def update_config(vllm_config: VllmConfig, host_update: Callable[[], None]) -> None:
    # The host goes first: it sets other things only while the worker class is still "auto".
    host_update()
    require_hooks(hook for hook in HOOKS if not hook.in_worker)
    make_plan(vllm_config)

    parallel, scheduler = vllm_config.parallel_config, vllm_config.scheduler_config
    parallel.worker_cls = extension_name(WORKER_MODULE, parallel.worker_cls)
    if not isinstance(scheduler.scheduler_cls, str):
        chosen = scheduler.get_scheduler_cls()
        scheduler.scheduler_cls = f"{chosen.__module__}.{chosen.__qualname__}"
    scheduler.scheduler_cls = extension_name(SCHEDULER_MODULE, scheduler.scheduler_cls)
    raise_on_failed_requests()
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
