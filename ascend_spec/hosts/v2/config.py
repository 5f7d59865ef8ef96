"""What this adapter changes while vLLM builds its config."""

import functools

from vllm.config import VllmConfig
from vllm.exceptions import GenerationError
from vllm_ascend.ascend_config import get_ascend_config

from ascend_spec.hosts.front_end import extend_front_end
from ascend_spec.hosts.patching import Stock, override, wrap, write
from ascend_spec.hosts.plan import options_of
from ascend_spec.hosts.v2.door import V2Door
from ascend_spec.options import OFF_SWITCH, ConfigError
from ascend_spec.schedule import DraftLenSchedule, auto_lengths


def before_host(vllm_config: VllmConfig) -> None:
    """The host sizes its graphs by the schedule, so that is translated first."""
    if (schedule := options_of(vllm_config).draft_len_schedule) is None:
        return
    speculative = vllm_config.speculative_config
    if isinstance(schedule, DraftLenSchedule):
        ranges = schedule.ranges()
    else:
        ranges = _ranges_with_each_length(vllm_config.num_speculative_tokens)
        capture_each_length_for_any_batch()
    if speculative.num_speculative_tokens_per_batch_size not in (None, ranges):
        raise ConfigError(
            "draft_len_schedule and num_speculative_tokens_per_batch_size are both set. "
            "Remove one of the two."
        )
    if vllm_config.parallel_config.data_parallel_size > 1 and vllm_config.model_config.is_moe:
        raise ConfigError(
            "draft_len_schedule cannot work with data parallelism on a MoE model, whose ranks must "
            "draft in step, and on this host do not share a length. Remove it, or run independent "
            "servers."
        )
    write(speculative, num_speculative_tokens_per_batch_size=ranges)


def _ranges_with_each_length(longest: int) -> list[tuple[int, int, int]]:
    """For "auto": the host then captures them all. The scheduler does not follow these."""
    lengths = reversed(auto_lengths(longest))
    return [(size, size, length) for size, length in enumerate(lengths, start=1)]


@functools.cache
def capture_each_length_for_any_batch() -> None:
    """In each process that sizes graphs."""
    wrap(VllmConfig, _AnyBatchAtAnyLength())


class _AnyBatchAtAnyLength:
    HOST = "vllm.config:VllmConfig"

    @override
    def get_decode_cudagraph_query_lens(
        self, stock: Stock, host: VllmConfig, decode_query_len: int
    ) -> dict[int, int]:
        most_requests: dict[int, int] = stock(host, decode_query_len)
        longest, speculative = host.num_speculative_tokens, host.speculative_config
        # Told by its ranges, since the drafter's copy of the config lacks the plugin's options.
        ranges = speculative and speculative.num_speculative_tokens_per_batch_size
        if ranges != _ranges_with_each_length(longest) or decode_query_len <= longest:
            return most_requests
        widths = (decode_query_len - longest + length for length in auto_lengths(longest))
        return dict.fromkeys(widths, host.scheduler_config.max_num_seqs)


def after_host(vllm_config: VllmConfig) -> None:
    _check_scheduler_can_be_extended(vllm_config)
    extend_front_end(GenerationError, V2Door)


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
