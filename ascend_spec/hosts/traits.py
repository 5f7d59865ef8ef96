"""What differs among the releases that the V1 adapter serves. It tests no version elsewhere."""

from dataclasses import dataclass

from ascend_spec.hosts.releases import host_series


@dataclass(frozen=True)
class Trait:
    """It holds for the series from 0.`first` to 0.`last`."""

    first: int
    last: int

    def holds(self) -> bool:
        """It reads the installed version, so ask at start-up."""
        return (0, self.first) <= host_series() <= (0, self.last)


# What a release has.
TAKES_FOREIGN_OPTIONS = Trait(23, 26)  # In `additional_config`. Later ones raise on them.
DRAWS_NOISE_AHEAD = Trait(23, 24)  # The option `enable_async_exponential`.
LEAVES_DRAFTER_SP_TO_THE_PROPOSER = Trait(23, 26)  # Later, each draft model does its own.
HAS_LENGTH_BY_BATCH_SIZE = Trait(24, 30)  # The option `num_speculative_tokens_per_batch_size`.
PADS_NEW_REQUESTS = Trait(25, 30)  # With placeholder drafts, so that the step stays uniform.
SAMPLES_DRAFTS = Trait(27, 30)  # Under draft_sample_method="probabilistic".
TELLS_THE_PROPOSER_ITS_LENGTH = Trait(27, 30)
HONOURS_THINKING_BUDGETS = Trait(27, 30)
HAS_A_DEVICE_CONFIG_MODULE = Trait(27, 30)  # With `is_310p`.
HAS_GENERATION_ERROR_IN_EXCEPTIONS = Trait(29, 30)
DISCOUNTS_REJECTED_TOKENS_ON_DEVICE = Trait(30, 30)  # In the lengths of later draft steps.

# Its faults, where `mends` has a module for some of these releases alone.
NGRAM_OVERRUNS_THE_CONTEXT = Trait(23, 23)
RECOMPUTE_PADS_PROMPTS = Trait(23, 24)
CACHE_RESET_LOSES_TOKENS = Trait(23, 25)
BROKEN_GRAMMAR_STOPS_THE_ENGINE = Trait(23, 25)
SKIPS_DRAFTS_AT_THE_LIMIT = Trait(27, 30)  # Or at the end of a shorter drafter's context.
