"""Routes an engine's worker, scheduler and front end through this adapter."""

from vllm.config import VllmConfig
from vllm.exceptions import GenerationError
from vllm_ascend.ascend_config import get_ascend_config

from ascend_spec.hosts.front_end import extend_front_end
from ascend_spec.hosts.hooks import require_hooks, route_config
from ascend_spec.hosts.plan import checked_schedule
from ascend_spec.hosts.v2.hooks import HOOKS
from ascend_spec.hosts.v2.plan import make_plan
from ascend_spec.options import OFF_SWITCH, ConfigError

_HOST_OPTION = "num_speculative_tokens_per_batch_size"


def before_host(vllm_config: VllmConfig) -> None:
    """The host sizes its graphs by the schedule, so that is translated first."""
    if (schedule := checked_schedule(vllm_config)) is None:
        return
    speculative, ranges = vllm_config.speculative_config, schedule.ranges()
    if getattr(speculative, _HOST_OPTION) not in (None, ranges):
        raise ConfigError(
            f"draft_len_schedule and {_HOST_OPTION} are both set. Remove one of the two."
        )
    if vllm_config.parallel_config.data_parallel_size > 1 and vllm_config.model_config.is_moe:
        raise ConfigError(
            "draft_len_schedule cannot work with data parallelism on a MoE model, whose ranks must "
            "draft in step. Remove it, or run independent servers."
        )
    setattr(speculative, _HOST_OPTION, ranges)


def after_host(vllm_config: VllmConfig) -> None:
    require_hooks(hook for hook in HOOKS if not hook.in_worker)
    make_plan(vllm_config)
    _check_scheduler_can_be_extended(vllm_config)
    route_config(vllm_config, "ascend_spec.hosts.v2.worker", "ascend_spec.hosts.scheduler")
    extend_front_end(GenerationError)


def _check_scheduler_can_be_extended(vllm_config: VllmConfig) -> None:
    """The host finds these two by the scheduler's name, which the plugin changes."""
    if vllm_config.diffusion_config is not None:
        raise ConfigError(
            f"diffusion models are not supported. Set {OFF_SWITCH}=0 to run the stock host."
        )
    by_option = get_ascend_config().scheduler_config.decoder_append_prefill_enable
    if "AppendPrefill" in str(vllm_config.scheduler_config.scheduler_cls) and not by_option:
        raise ConfigError(
            "choose the append-prefill scheduler with decoder_append_prefill_enable in "
            "--additional-config, and not with --scheduler-cls."
        )
