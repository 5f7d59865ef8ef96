"""Hands `draft_len_schedule` to a V2 host, which runs it as its own option by batch size.

The host drops that option for a MoE model's data-parallel ranks. There it only gets the graphs.
"""

import functools

from vllm.config import VllmConfig

from ascend_spec.hosts.patching import Stock, Wrapper, override, set_existing_attrs
from ascend_spec.hosts.planning.common import draft_lengths, ranks_draft_in_step
from ascend_spec.hosts.planning.storage import given_options
from ascend_spec.options import ConfigError, Options
from ascend_spec.policy.schedule import AUTO, DraftLenSchedule

# With any of these above 1, the host stops at a step that has no full graph.
_NEED_FULL_GRAPHS = ("oproj", "mlp", "shared_expert", "gproj", "qkv_iproj")


def hand_to_the_host(vllm_config: VllmConfig, schedule: DraftLenSchedule | str) -> None:
    """Sets the host's option. The host sizes its graphs by it, so this comes before its hooks."""
    speculative = vllm_config.speculative_config
    if isinstance(schedule, DraftLenSchedule):
        ranges = schedule.ranges()
    else:  # No step follows these. They make the host capture the drafter at each length.
        lengths = reversed(draft_lengths(schedule, vllm_config))
        ranges = [(size, size, length) for size, length in enumerate(lengths, start=1)]
    if speculative.num_speculative_tokens_per_batch_size not in (None, ranges):
        raise ConfigError(
            "draft_len_schedule and num_speculative_tokens_per_batch_size are both set. "
            "Remove one of the two."
        )
    if speculative.prefill_context_kv_only:
        raise ConfigError(
            "draft_len_schedule cannot work with prefill_context_kv_only, under which nothing is "
            "drafted. Remove the schedule."
        )
    capture_each_length_for_any_batch()
    if ranks_draft_in_step(vllm_config):
        _check_ranks_can_share(vllm_config)
    else:
        set_existing_attrs(speculative, num_speculative_tokens_per_batch_size=ranges)


def _check_ranks_can_share(vllm_config: VllmConfig) -> None:
    finegrained = vllm_config.additional_config.get("finegrained_tp_config", {})
    for name in (f"{part}_tensor_parallel_size" for part in _NEED_FULL_GRAPHS):
        if finegrained.get(name, 0) > 1:
            raise ConfigError(
                f"draft_len_schedule cannot work with {name}, which needs a full graph at every "
                "step. Switch that off, or remove the schedule."
            )
    if vllm_config.parallel_config.decode_context_parallel_size > 1:
        raise ConfigError(
            "draft_len_schedule cannot work with decode context parallelism, which fixes the "
            "length. Switch that off, or remove the schedule."
        )


@functools.cache
def capture_each_length_for_any_batch() -> None:
    """Makes the graphs cover every batch size, where the length does not follow from that size.

    Each process that sizes them calls it.
    """
    _AnyBatchAtAnyLength(VllmConfig).attach()


class _AnyBatchAtAnyLength(Wrapper):
    HOST = VllmConfig

    @override
    def get_decode_cudagraph_query_lens(
        self, stock: Stock, host: VllmConfig, decode_query_len: int
    ) -> dict[int, int]:
        most_requests: dict[int, int] = stock(host, decode_query_len)
        num_spec_tokens = host.num_speculative_tokens
        schedule = Options.parse(given_options(host)).draft_len_schedule
        is_free = schedule == AUTO or (schedule and ranks_draft_in_step(host))
        if not (is_free and 0 < num_spec_tokens < decode_query_len):
            return most_requests
        # An idle rank's step, and the host's warm-up, have the longest.
        lengths = sorted({*draft_lengths(schedule, host), num_spec_tokens})
        widths = (decode_query_len - num_spec_tokens + length for length in lengths)
        return dict.fromkeys(widths, host.scheduler_config.max_num_seqs)
