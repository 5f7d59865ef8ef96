"""Decides whether the plugin serves a config, plans for it, and routes it through an adapter.

vLLM repeats each step for copies of the config, so they must be idempotent.
"""

from vllm import envs
from vllm.config import VllmConfig
from vllm.platforms import current_platform

from ascend_spec.hosts import PLATFORM_HOOKS, traits
from ascend_spec.hosts.host_check import load, refuse_drift
from ascend_spec.hosts.log import logger
from ascend_spec.hosts.patching import extension_name, write
from ascend_spec.hosts.plan import Plan
from ascend_spec.hosts.releases import UnfitHost, adapter_name
from ascend_spec.hosts.storage import recall, store
from ascend_spec.options import KEY, OFF_SWITCH, ConfigError, switched_off


def set_options_aside(vllm_config: VllmConfig) -> None:
    """Also when switched off, so that a rollback needs no change to the command."""
    additional = vllm_config.additional_config
    has_options = isinstance(additional, dict) and KEY in additional
    if has_options and not traits.TAKES_FOREIGN_OPTIONS.holds():
        others = {name: value for name, value in additional.items() if name != KEY}
        write(vllm_config, additional_config=others)
        store(vllm_config, KEY, additional[KEY])


def before_host(vllm_config: VllmConfig) -> None:
    if adapter := _adapter(vllm_config, "config"):
        load(f"{adapter}.config").before_host(vllm_config)


def after_host(vllm_config: VllmConfig) -> None:
    if not (adapter := _adapter(vllm_config, "config", "plan", "scheduler")):
        return
    if Plan.of(vllm_config) is None:
        load(f"{adapter}.plan").make_plan(vllm_config).store_in(vllm_config)
    load(f"{adapter}.config").after_host(vllm_config)

    parallel, scheduler = vllm_config.parallel_config, vllm_config.scheduler_config
    chosen = scheduler.scheduler_cls
    if not isinstance(chosen, str):
        cls = scheduler.get_scheduler_cls()
        chosen = f"{cls.__module__}.{cls.__qualname__}"
    write(scheduler, scheduler_cls=extension_name(f"{adapter}.scheduler", chosen))
    write(parallel, worker_cls=extension_name(f"{adapter}.worker", parallel.worker_cls))


def _adapter(vllm_config: VllmConfig, *modules: str) -> str | None:
    """The adapter's package, once these of its modules fit the host; or None for the stock host."""
    has_options = recall(vllm_config, KEY) is not None
    if vllm_config.model_config is None or not (vllm_config.speculative_config or has_options):
        return None
    if switched_off():
        logger.info_once("ascend_spec is off (%s=0): this is the stock host.", OFF_SWITCH)
        return None
    if current_platform.device_name != "npu":
        if has_options:
            raise ConfigError(
                f"its options are set, but vLLM runs on {current_platform.device_name!r}. Install "
                "vllm-ascend, run under `ascend-spec emulate`, or remove the options."
            )
        return None
    try:
        return _fitting_adapter(modules, has_options)
    except UnfitHost as error:
        if has_options:
            raise
        # Nothing is attached yet, and being installed must not stop a server.
        logger.warning_once("ascend_spec is off, and this is the stock host: %s.", error.cause)
        return None


def _fitting_adapter(modules: tuple[str, ...], has_options: bool) -> str | None:
    adapter = adapter_name()
    if adapter == "v1" and envs.VLLM_USE_V2_MODEL_RUNNER:
        cause = "on this release it extends the V1 runner alone, and VLLM_USE_V2_MODEL_RUNNER is 1"
        if has_options:
            raise ConfigError(f"its options are set, but {cause}. Unset that, or remove them.")
        logger.warning_once("ascend_spec is off, because %s: this is the stock host.", cause)
        return None
    missing = [name for name in PLATFORM_HOOKS if not hasattr(type(current_platform), name)]
    refuse_drift(f"lacks {type(current_platform).__name__}.{name}" for name in missing)
    for module in modules:
        load(f"{__package__}.{adapter}.{module}")
    return f"{__package__}.{adapter}"
