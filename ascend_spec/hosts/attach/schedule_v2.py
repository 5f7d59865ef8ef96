"""Hands `draft_len_schedule` to a V2 host, which runs it as its own option by batch size."""

import functools

from vllm.config import VllmConfig

from ascend_spec.hosts.attach.patching import Stock, Wrapper, override, write
from ascend_spec.options import ConfigError
from ascend_spec.schedule import DraftLenSchedule, auto_lengths


def hand_to_the_host(vllm_config: VllmConfig, schedule: DraftLenSchedule | str) -> None:
    """Sets the host's option. The host sizes its graphs by it, so this comes before its hooks."""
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
    """Returns ranges that make the host capture each length of "auto". No step follows them."""
    lengths = reversed(auto_lengths(longest))
    return [(size, size, length) for size, length in enumerate(lengths, start=1)]


@functools.cache
def capture_each_length_for_any_batch() -> None:
    """Makes the graphs of "auto" cover every batch size. Each process that sizes them calls it."""
    _AnyBatchAtAnyLength(VllmConfig).attach()


class _AnyBatchAtAnyLength(Wrapper):
    HOST = VllmConfig

    @override
    def get_decode_cudagraph_query_lens(
        self, stock: Stock, host: VllmConfig, decode_query_len: int
    ) -> dict[int, int]:
        most_requests: dict[int, int] = stock(host, decode_query_len)
        longest, speculative = host.num_speculative_tokens, host.speculative_config
        # "auto" is told by its ranges, since the drafter's copy of the config may lack our options.
        ranges = speculative and speculative.num_speculative_tokens_per_batch_size
        if ranges != _ranges_with_each_length(longest) or decode_query_len <= longest:
            return most_requests
        widths = (decode_query_len - longest + length for length in auto_lengths(longest))
        return dict.fromkeys(widths, host.scheduler_config.max_num_seqs)
