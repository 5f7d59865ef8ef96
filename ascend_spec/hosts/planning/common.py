"""Makes the part of the plan that is the same for both model runners."""

from dataclasses import replace

from vllm.config import VllmConfig

from ascend_spec.hosts import traits
from ascend_spec.hosts.planning.command import leaves_the_kind_of_draft_open
from ascend_spec.hosts.planning.plan import Plan
from ascend_spec.hosts.planning.storage import given_options
from ascend_spec.ops.noise import MAX_DRAFTS, MAX_VOCAB
from ascend_spec.options import CannotServe, ConfigError, Options
from ascend_spec.policy.draft_mode import DraftMode
from ascend_spec.policy.schedule import (
    AUTO,
    DraftLenSchedule,
    auto_lengths,
    shapes_with_fewer_passes,
)
from ascend_spec.sampling.checks import MAX_ROWS

_SAMPLER_OPTIONS = ("verification", "backend", "sharded_sampling", "lookup_drafts")


def options_of(vllm_config: VllmConfig) -> Options:
    options, limit = Options.parse(given_options(vllm_config)), vllm_config.num_speculative_tokens
    if (schedule := options.draft_len_schedule) is not None:
        if vllm_config.speculative_config is None:
            raise ConfigError("draft_len_schedule needs a drafter. Add --speculative-config.")
        if isinstance(schedule, DraftLenSchedule) and schedule.max_length > limit:
            raise ConfigError(
                f"draft_len_schedule asks for {schedule.max_length} drafts, but "
                f"num_speculative_tokens is {limit}. Raise that, or shorten the schedule."
            )
    if options.lookup_drafts:
        if vllm_config.speculative_config is None:
            raise ConfigError("lookup_drafts needs a drafter. Add --speculative-config.")
        if options.lookup_drafts >= limit:
            raise ConfigError(
                f"lookup_drafts is {options.lookup_drafts}, but num_speculative_tokens is {limit}, "
                f"which counts those drafts too. For {limit} passes of the drafter, set "
                f"num_speculative_tokens to {limit + options.lookup_drafts}."
            )
    return options


def uses_context_parallelism(vllm_config: VllmConfig) -> bool:
    parallel = vllm_config.parallel_config
    return bool(parallel.prefill_context_parallel_size * parallel.decode_context_parallel_size > 1)


def ranks_draft_in_step(vllm_config: VllmConfig) -> bool:
    """Returns whether data-parallel ranks meet in every pass, as those of a MoE model do."""
    model = vllm_config.model_config
    return bool(vllm_config.parallel_config.data_parallel_size > 1 and model and model.is_moe)


def host_varies_length(vllm_config: VllmConfig) -> bool:
    speculative = vllm_config.speculative_config
    has_option = speculative is not None and traits.HAS_LENGTH_BY_BATCH_SIZE.holds()
    return has_option and speculative.num_speculative_tokens_per_batch_size is not None


def plan_for(
    vllm_config: VllmConfig,
    *,
    extends_drafter: bool,
    host_only: str | None,  # A feature in use that only the host's sampler has.
    obstacle: str | None,  # What keeps the plugin from sampling the drafts.
    lookup_obstacle: str | None,  # What keeps it from looking drafts up.
    block_by: str | None = None,  # An option of vllm-ascend's that asks for block verification.
) -> Plan:
    options, given = options_of(vllm_config), given_options(vllm_config)
    speculative, schedule = vllm_config.speculative_config, options.draft_len_schedule
    _check_limits(vllm_config)
    wanted = DraftMode.ARGMAX
    if speculative is not None and leaves_the_kind_of_draft_open():
        wanted = DraftMode.ADAPTIVE
    elif speculative is not None and speculative.draft_sample_method == "probabilistic":
        wanted = DraftMode.SAMPLED
    plan = Plan(
        requested_rule=options.verification,
        wanted_backend=options.backend,
        on_nan=options.on_nan,
        schedule=schedule if isinstance(schedule, DraftLenSchedule) else None,
        auto_length=schedule == AUTO,
        lengths=draft_lengths(schedule, vllm_config),
        ranks_share_a_length=schedule is not None and ranks_draft_in_step(vllm_config),
        # The frontend marks other offline engines, once it is known that they are.
        is_offline=vllm_config.parallel_config.distributed_executor_backend == "external_launcher",
        extends_drafter=extends_drafter,
        draft_mode=DraftMode.ARGMAX if obstacle else wanted,
        argmax_because=obstacle if wanted is DraftMode.ADAPTIVE else None,
        sharded=options.sharded_sampling,
        sampler_option=next((name for name in _SAMPLER_OPTIONS if given.get(name)), None),
    )
    plan = _with_lookup(plan, vllm_config, options.lookup_drafts, lookup_obstacle)
    if host_only:
        return plan.keeping_host_sampler(host_only)
    if speculative and speculative.rejection_sample_method == "block":
        block_by = block_by or 'rejection_sample_method="block"'
    if block_by:
        if given.get("verification", "block") != "block":
            raise ConfigError(
                f'{block_by} means verification="block", but verification is '
                f'"{plan.requested_rule}". Remove one of the two.'
            )
        plan = replace(plan, requested_rule="block")
    if wanted is DraftMode.SAMPLED and obstacle:
        return plan.warning(f'draft_sample_method="probabilistic" has no effect with {obstacle}.')
    if (
        speculative
        and wanted is DraftMode.ARGMAX
        and plan.requested_rule != "standard"
        and not obstacle
    ):
        return plan.warning(
            f'verification="{plan.requested_rule}" accepts more with '
            'draft_sample_method="probabilistic".'
        )
    return plan


def _with_lookup(plan: Plan, config: VllmConfig, asked: int | None, obstacle: str | None) -> Plan:
    speculative, num_spec_tokens = config.speculative_config, config.num_speculative_tokens
    if speculative is not None and not plan.extends_drafter:
        obstacle = f"the host's {speculative.method} drafter, which the plugin does not extend"
    if asked and obstacle:
        raise ConfigError(f"lookup_drafts cannot work with {obstacle}. Remove one of the two.")
    plan = replace(plan, num_passes=num_spec_tokens - (asked or 0), lookup_drafts=asked or 0)
    if speculative is None or obstacle or asked == 0:
        return plan
    # A drafter that makes its drafts in one pass saves nothing by making fewer.
    if plan.auto_length and not speculative.parallel_drafting:
        shapes = shapes_with_fewer_passes(num_spec_tokens, plan.num_passes)
        plan = replace(plan, further_shapes=shapes)
    return replace(plan, rescues=True)


def draft_lengths(schedule: DraftLenSchedule | str | None, config: VllmConfig) -> tuple[int, ...]:
    """Returns all lengths that a schedule can choose, rising."""
    if isinstance(schedule, DraftLenSchedule):
        sizes = range(1, config.scheduler_config.max_num_seqs + 1)
        return tuple(sorted(set(map(schedule.draft_len, sizes))))
    return auto_lengths(config.num_speculative_tokens) if schedule else ()


def _check_limits(vllm_config: VllmConfig) -> None:
    num_spec_tokens = vllm_config.num_speculative_tokens
    size = vllm_config.scheduler_config.max_num_seqs
    for name, value, limit in (
        ("num_speculative_tokens", num_spec_tokens, MAX_DRAFTS),
        ("the vocabulary", vllm_config.model_config.get_vocab_size(), MAX_VOCAB),
        ("max_num_seqs x (K + 1)", size * (num_spec_tokens + 1), MAX_ROWS),
    ):
        if value > limit:
            raise CannotServe(f"{name} may be {limit:,} at most, got {value:,}")
