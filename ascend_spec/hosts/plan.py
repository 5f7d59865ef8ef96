"""What the plugin does for one engine: decided once, and carried to each process in the config."""

from dataclasses import asdict, dataclass, replace
from typing import Any

from vllm.config import VllmConfig

from ascend_spec.checks import MAX_ROWS
from ascend_spec.hosts.command import leaves_the_kind_of_draft_open
from ascend_spec.hosts.releases import installed
from ascend_spec.hosts.storage import recall, store
from ascend_spec.ops.interface import Method
from ascend_spec.ops.noise import MAX_DRAFTS, MAX_VOCAB
from ascend_spec.options import KEY, OFF_SWITCH, ConfigError, Options
from ascend_spec.schedule import AUTO, DraftLenSchedule, auto_lengths

_PLAN_KEY = f"{KEY}_plan"
_SAMPLER_OPTIONS = ("verification", "backend", "sharded_sampling")


@dataclass(frozen=True, kw_only=True)
class Plan:
    method: Method
    backend: str
    on_nan: str
    schedule: DraftLenSchedule | None
    auto_length: bool = False
    lengths: tuple[int, ...] = ()  # All that either of those can choose, rising.
    ranks_share_a_length: bool = False  # Data-parallel ranks of a MoE model draft in step.
    extends_drafter: bool
    drafter_sp: bool
    sampled_drafts: bool
    by_choice: bool = False  # Drafts are sampled only while that pays, and seeds are `coupled`.
    argmax_because: str | None = None  # Although the command leaves the choice to us.
    sharded: bool = False  # Each TP rank verifies its share of the requests.
    eager_drafter: bool = False  # Although the user did not ask for one.
    serves_sampling: bool = True  # If not, the host's sampler is kept.
    sampler_option: str | None = None  # One that the user set, which needs the plugin's sampler.
    warnings: tuple[str, ...] = ()

    @property
    def rule(self) -> Method:
        """The rule that runs. All three accept drafts that were not sampled equally often, and
        under `coupled` nothing that happens to the drafts can change a seeded text.
        """
        return self.method if self.sampled_drafts else "coupled"

    @property
    def drafts(self) -> str:
        """Their kind, in words."""
        if self.by_choice:
            return "sampled or argmax drafts"
        cause = f" because of {self.argmax_because}" if self.argmax_because else ""
        return "sampled drafts" if self.sampled_drafts else f"argmax drafts{cause}"

    @classmethod
    def of(cls, vllm_config: VllmConfig) -> Any:
        """The stored plan; None if the plugin does not serve this config."""
        if (stored := recall(vllm_config, _PLAN_KEY)) is None:
            return None
        schedule = stored["plan"]["schedule"]
        return cls(**{**stored["plan"], "schedule": schedule and DraftLenSchedule(**schedule)})

    def store_in(self, vllm_config: VllmConfig) -> None:
        """As plain data, which vLLM can hash. The version keeps apart what two releases compile."""
        store(vllm_config, _PLAN_KEY, {"version": installed("ascend-spec"), "plan": asdict(self)})

    def warning(self, message: str) -> "Plan":
        return replace(self, warnings=(*self.warnings, message))

    def keeping_host_sampler(self, feature: str) -> "Plan":
        if self.sampler_option:
            raise ConfigError(
                f"option {self.sampler_option} needs the plugin's sampler, but {feature} needs the "
                "host's. Remove one of the two."
            )
        plan = replace(self, serves_sampling=False, sampled_drafts=False, by_choice=False)
        return plan.warning(f"keeping the host's sampler, because only it does {feature}.")


def given_options(vllm_config: VllmConfig) -> Any:
    given = recall(vllm_config, KEY)
    return {} if given is None else given


def uses_context_parallelism(vllm_config: VllmConfig) -> bool:
    parallel = vllm_config.parallel_config
    return bool(parallel.prefill_context_parallel_size * parallel.decode_context_parallel_size > 1)


def options_of(vllm_config: VllmConfig) -> Options:
    options, limit = Options.parse(given_options(vllm_config)), vllm_config.num_speculative_tokens
    if (schedule := options.draft_len_schedule) is not None:
        if vllm_config.speculative_config is None:
            raise ConfigError("draft_len_schedule needs a drafter. Add --speculative-config.")
        if isinstance(schedule, DraftLenSchedule) and schedule.longest > limit:
            raise ConfigError(
                f"draft_len_schedule asks for {schedule.longest} drafts, but "
                f"num_speculative_tokens is {limit}. Raise that, or shorten the schedule."
            )
    return options


def plan_for(
    vllm_config: VllmConfig,
    *,
    extends_drafter: bool,
    drafter_sp: bool,
    host_only: str | None,  # A feature in use that only the host's sampler has.
    block_by: str | None,  # The host's option that asks for block verification.
    obstacle: str | None,  # What keeps the plugin from sampling the drafts.
) -> Plan:
    """The part of the decision that is the same on every host."""
    options, given = options_of(vllm_config), given_options(vllm_config)
    speculative = vllm_config.speculative_config
    _check_limits(vllm_config)
    asks_to_sample = speculative is not None and speculative.draft_sample_method == "probabilistic"
    is_open = speculative is not None and leaves_the_kind_of_draft_open()
    schedule = options.draft_len_schedule
    plan = Plan(
        method=options.verification,
        backend=options.backend,
        on_nan=options.on_nan,
        schedule=schedule if isinstance(schedule, DraftLenSchedule) else None,
        auto_length=schedule == AUTO,
        lengths=_lengths_of(schedule, vllm_config),
        extends_drafter=extends_drafter,
        drafter_sp=drafter_sp,
        sampled_drafts=(asks_to_sample or is_open) and not obstacle,
        by_choice=is_open and not obstacle,
        argmax_because=obstacle if is_open else None,
        sharded=options.sharded_sampling,
        sampler_option=next((name for name in _SAMPLER_OPTIONS if given.get(name)), None),
    )
    if host_only:
        return plan.keeping_host_sampler(host_only)
    if block_by:
        if given.get("verification", "block") != "block":
            raise ConfigError(
                f'{block_by} means verification="block", but verification is "{plan.method}". '
                "Remove one of the two."
            )
        plan = replace(plan, method="block")
    if asks_to_sample and obstacle:
        return plan.warning(f'draft_sample_method="probabilistic" has no effect with {obstacle}.')
    if (
        speculative is not None
        and plan.method != "standard"
        and not (plan.sampled_drafts or obstacle)
    ):
        return plan.warning(
            f'verification="{plan.method}" accepts more with draft_sample_method="probabilistic".'
        )
    return plan


def _lengths_of(schedule: DraftLenSchedule | str | None, config: VllmConfig) -> tuple[int, ...]:
    if isinstance(schedule, DraftLenSchedule):
        sizes = range(1, config.scheduler_config.max_num_seqs + 1)
        return tuple(sorted(set(map(schedule.draft_len, sizes))))
    return auto_lengths(config.num_speculative_tokens) if schedule else ()


def _check_limits(vllm_config: VllmConfig) -> None:
    depth, size = vllm_config.num_speculative_tokens, vllm_config.scheduler_config.max_num_seqs
    for name, value, limit in (
        ("num_speculative_tokens", depth, MAX_DRAFTS),
        ("the vocabulary", vllm_config.model_config.get_vocab_size(), MAX_VOCAB),
        ("max_num_seqs x (K + 1)", size * (depth + 1), MAX_ROWS),
    ):
        if value > limit:
            raise ConfigError(
                f"{name} may be {limit:,} at most, got {value:,}. "
                f"Set {OFF_SWITCH}=0 to run the stock host."
            )
