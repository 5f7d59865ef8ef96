"""Starts the plugin in the engine core, and leaves one plan there and in the workers."""

from typing import Any

from vllm.config import VllmConfig
from vllm.plugins import load_general_plugins

from ascend_spec.hosts import patches
from ascend_spec.hosts.attach.fallback import step_aside, trying_to_serve, warn_of_stepping_aside
from ascend_spec.hosts.attach.host_check import check_host
from ascend_spec.hosts.attach.summary import coverage_of, slowness_warning, summary_of
from ascend_spec.hosts.log import logger
from ascend_spec.hosts.messages import HANDSHAKE, settled_plan
from ascend_spec.hosts.patching import Stock, inject_mixin
from ascend_spec.hosts.planning.plan import Plan
from ascend_spec.options import KEY, CannotServe


def start(stock: Stock, core: Any, vllm_config: VllmConfig, *args: Any, **kwargs: Any) -> None:
    """Wraps `EngineCore.__init__`, which starts the workers and then builds the scheduler.

    The check comes before the workers start, so that they can step aside too. The scheduler is
    extended last, by the plan that the workers have settled.
    """
    if (plan := Plan.of(vllm_config)) is None:
        stock(core, vllm_config, *args, **kwargs)
        return
    load_general_plugins()  # The host's own plugins patch the scheduler that the check imports.
    try:
        with trying_to_serve():
            _check(vllm_config, plan)
    except CannotServe as error:
        step_aside(vllm_config, error)
    stock(core, vllm_config, *args, **kwargs)

    # The last rank is of the last pipeline stage, which samples.
    settled = core.collective_rpc(settled_plan)[-1]
    if isinstance(settled, str):
        step_aside(vllm_config, CannotServe(settled))
        warn_of_stepping_aside(settled, patches.in_the_config(plan))
        setattr(core, HANDSHAKE, lambda client_index: None)
    else:
        _extend_scheduler(core, settled, vllm_config)


def _extend_scheduler(core: Any, settled: Plan, vllm_config: VllmConfig) -> None:
    from ascend_spec.hosts.scheduler.scheduler import SpecScheduler

    scheduler = inject_mixin(core.scheduler, SpecScheduler)
    scheduler.attach(settled)
    targets = [scheduler, scheduler.kv_cache_manager, core.structured_output_manager]
    plan = patches.apply("core", settled, targets)
    plan.store_in(vllm_config)
    setattr(core, HANDSHAKE, scheduler.greet_frontend)
    for warning in filter(None, [*plan.warnings, slowness_warning(plan)]):
        logger.warning("%s: %s", KEY, warning)
    logger.info("%s\n%s", summary_of(plan, vllm_config), coverage_of(vllm_config))


def _check(vllm_config: VllmConfig, plan: Plan) -> None:
    chosen = vllm_config.scheduler_config.get_scheduler_cls()
    if "Scheduler" not in [cls.__name__ for cls in chosen.__mro__]:
        raise CannotServe(f"the scheduler {chosen.__name__} does not derive from vLLM's")
    ours = ["ascend_spec.hosts.scheduler.scheduler", *patches.modules_in("core", plan.patches)]
    check_host(ours, [chosen])
