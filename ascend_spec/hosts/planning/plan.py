"""Holds what the plugin does for one engine. vLLM's config carries it to every process."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from vllm.config import VllmConfig

from ascend_spec.hosts.planning.storage import OFF_BECAUSE, PLAN, recall, store
from ascend_spec.ops.interface import Method
from ascend_spec.options import ConfigError
from ascend_spec.policy.draft_mode import DraftMode
from ascend_spec.policy.fallbacks import Fallback
from ascend_spec.policy.schedule import DraftLenSchedule, Shape


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Says what every process does. The frontend makes it, and the workers settle the rest."""

    requested_rule: Method
    wanted_backend: str
    on_nan: str
    schedule: DraftLenSchedule | None = None
    auto_length: bool = False
    lengths: tuple[int, ...] = ()  # All that either of those can choose, rising.
    ranks_share_a_length: bool = False  # Data-parallel ranks of a MoE model draft in step.
    num_passes: int = 0  # The most drafts that the drafter makes. Those past them are looked up.
    lookup_drafts: int = 0
    further_shapes: tuple[Shape, ...] = ()  # Those with fewer passes, which "auto" may choose.
    rescues: bool = False  # Long matches may replace the drafts of a drafter that has faded.
    is_offline: bool = False  # Its texts repeat for the same engine seed and requests.
    extends_drafter: bool
    drafter_sp: bool = False
    draft_mode: DraftMode
    argmax_because: str | None = None  # Although the command leaves the choice to the plugin.
    sharded: bool = False  # Each TP rank verifies its share of the requests.
    eager_drafter: bool = False  # Although the user did not ask for one.
    serves_sampling: bool = True  # If not, the host's sampler is kept.
    sampler_option: str | None = None  # One that the user set, which needs the plugin's sampler.
    patches: tuple[str, ...] = ()  # A process takes out those that find no target in it.
    guards_nan: bool = True  # Unless the workers find that their device produces none.
    backend: str = ""  # The workers choose it,
    backend_because: str = ""  # for this reason.
    # A step's time over that of the host's sampler, by case and batch size.
    time_ratios: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    fallbacks: tuple[Fallback, ...] = ()

    @staticmethod
    def of(vllm_config: VllmConfig) -> "Plan | None":
        """Returns the stored plan, or None if the plugin does not serve this config."""
        return None if recall(vllm_config, OFF_BECAUSE) else recall(vllm_config, PLAN)

    def store_in(self, vllm_config: VllmConfig) -> None:
        store(vllm_config, PLAN, self)

    @property
    def effective_rule(self) -> Method:
        """Returns the rule that runs, which is `coupled` for argmax drafts.

        All rules accept those equally often, and under `coupled` no draft can change a seeded text.
        """
        return "coupled" if self.draft_mode is DraftMode.ARGMAX else self.requested_rule

    @property
    def kinds_of_draft(self) -> tuple[bool, ...]:
        """Returns whether drafts are sampled, for each kind that the policy may choose."""
        # The policy chooses by the clock, which an offline engine does only if told to.
        if self.draft_mode is DraftMode.ADAPTIVE and (self.auto_length or not self.is_offline):
            return True, False
        return (self.draft_mode is not DraftMode.ARGMAX,)

    @property
    def has_lookup_shapes(self) -> bool:
        return bool(self.lookup_drafts or self.further_shapes)

    @property
    def shapes(self) -> list[Shape]:
        """Returns all that a schedule can choose, rising."""
        return sorted([*map(self.shape_of, self.lengths), *self.further_shapes])

    def shape_of(self, length: int | None = None) -> Shape:
        """Returns a length, by default the most, with as many passes as it may have."""
        length = self.num_passes + self.lookup_drafts if length is None else length
        return Shape(length, min(length, self.num_passes))

    def needs_repeatable_drafts(self, is_seeded: bool, has_grammar: bool) -> bool:
        """Returns whether a sampled request's text must repeat, and depends on its drafts."""
        if self.effective_rule == "coupled":
            return False
        if self.draft_mode is DraftMode.ADAPTIVE and (is_seeded or has_grammar):
            return False  # It is under `coupled`.
        return is_seeded or (self.is_offline and not self.auto_length)

    def warning(self, message: str) -> "Plan":
        return replace(self, warnings=(*self.warnings, message))

    def falling_back(self, fallback: Fallback) -> "Plan":
        return replace(self, fallbacks=tuple(dict.fromkeys((*self.fallbacks, fallback))))

    def keeping_host_sampler(self, feature: str) -> "Plan":
        if self.sampler_option:
            raise ConfigError(
                f"option {self.sampler_option} needs the plugin's sampler, but {feature} needs the "
                "host's. Remove one of the two."
            )
        return self.without_our_sampler(f"only it does {feature}")

    def without_our_sampler(self, cause: str) -> "Plan":
        plan = replace(self, serves_sampling=False, draft_mode=DraftMode.ARGMAX)
        plan = replace(plan, further_shapes=(), rescues=False).falling_back("sampler")
        return plan.warning(f"keeping the host's sampler, because {cause}.")
