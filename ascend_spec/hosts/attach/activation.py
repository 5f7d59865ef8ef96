"""Plans for a config while vLLM builds it, in the frontend, or steps aside.

vLLM builds copies of the config again in other processes. Those hold the decision already.
"""

from importlib import import_module

from vllm import envs
from vllm.config import VllmConfig
from vllm.platforms import current_platform

from ascend_spec.build import VERSION
from ascend_spec.hosts import PLATFORM_HOOKS, patches, traits
from ascend_spec.hosts.attach.fallback import step_aside, trying_to_serve, warn_of_stepping_aside
from ascend_spec.hosts.attach.host_check import check_host, refuse_drift
from ascend_spec.hosts.attach.processes import ProcessHooks
from ascend_spec.hosts.log import logger
from ascend_spec.hosts.patching import set_existing_attrs
from ascend_spec.hosts.planning.common import options_of
from ascend_spec.hosts.planning.plan import Plan
from ascend_spec.hosts.planning.storage import (
    OFF_BECAUSE,
    OPTIONS,
    PLAN,
    has_options,
    recall,
    store,
)
from ascend_spec.hosts.releases import adapter_name
from ascend_spec.options import KEY, OFF_SWITCH, CannotServe, ConfigError, switched_off


def set_options_aside(vllm_config: VllmConfig) -> None:
    """Moves our options out of the host's, also when switched off: a rollback keeps its command."""
    additional = vllm_config.additional_config
    if isinstance(additional, dict) and KEY in additional:
        changed = {k: v for k, v in additional.items() if k != KEY}
        set_existing_attrs(vllm_config, additional_config=changed)
        store(vllm_config, OPTIONS, additional[KEY])


def before_host(vllm_config: VllmConfig) -> None:
    """Names a bad option before anything else can go wrong, and hands on a schedule."""
    if has_options(vllm_config) and _needs_a_plan(vllm_config):
        adapter, schedule = adapter_name(), options_of(vllm_config).draft_len_schedule
        if adapter == "v2" and schedule is not None:
            check_host(["ascend_spec.hosts.planning.schedule_v2"])
            from ascend_spec.hosts.planning.schedule_v2 import hand_to_the_host

            hand_to_the_host(vllm_config, schedule)


def after_host(vllm_config: VllmConfig) -> None:
    """Stores a plan in the config and hooks the frontend, or marks the config as the host's."""
    if not _needs_a_plan(vllm_config):
        return
    try:
        with trying_to_serve():
            plan = _checked_plan(vllm_config)
    except CannotServe as error:
        step_aside(vllm_config, error)
        # Several API servers each build the config again, after their parent of rank -1.
        parallel = vars(vllm_config.parallel_config)
        if parallel.get("_api_process_count", 1) == 1 or parallel["_api_process_rank"] < 0:
            warn_of_stepping_aside(error.cause)
        return
    plan = patches.apply_to_config(plan, vllm_config)
    if traits.TAKES_FOREIGN_OPTIONS.holds():
        # Only these hosts let the plugin change what is compiled. Their cache's key covers this.
        compiled_for = {PLAN: f"{VERSION} {plan}"}
        changed = vllm_config.additional_config | compiled_for
        set_existing_attrs(vllm_config, additional_config=changed)
    from ascend_spec.hosts.frontend.hooks import hook_frontend

    hook_frontend()
    plan.store_in(vllm_config)
    store(vllm_config, f"{KEY}_hooks", ProcessHooks())


def _needs_a_plan(vllm_config: VllmConfig) -> bool:
    is_idle = not (vllm_config.speculative_config or has_options(vllm_config))
    is_decided = recall(vllm_config, PLAN) or recall(vllm_config, OFF_BECAUSE)
    if vllm_config.model_config is None or is_idle or is_decided:
        return False
    if switched_off():
        logger.info_once("ascend_spec is off (%s=0): this is the stock host.", OFF_SWITCH)
        return False
    if current_platform.device_name != "npu" and has_options(vllm_config):
        raise ConfigError(
            f"its options are set, but vLLM runs on {current_platform.device_name!r}. Install "
            "vllm-ascend, run under `ascend-spec emulate`, or remove the options."
        )
    return bool(current_platform.device_name == "npu")


def _checked_plan(vllm_config: VllmConfig) -> Plan:
    adapter, platform = adapter_name(), type(current_platform)
    if adapter == "v1" and envs.VLLM_USE_V2_MODEL_RUNNER:
        raise CannotServe(
            "on this release it extends the V1 runner alone, and VLLM_USE_V2_MODEL_RUNNER is 1"
        )
    missing = [name for name in PLATFORM_HOOKS if not hasattr(platform, name)]
    refuse_drift(f"lacks {platform.__name__}.{name}" for name in missing)
    planner = f"ascend_spec.hosts.planning.plan_{adapter}"
    check_host([planner, "ascend_spec.hosts.frontend.hooks"])
    plan = import_module(planner).make_plan(vllm_config)
    plan = patches.choose(plan, vllm_config)
    check_host(patches.modules_in("frontend", plan.patches))
    return plan
