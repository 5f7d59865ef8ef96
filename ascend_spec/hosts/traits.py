"""Names what differs among the host's releases. The table in `patches` has their faults."""

from ascend_spec.hosts.releases import Releases

V1_RUNNER = Releases(23, runner="v1")
V2_RUNNER = Releases(35, runner="v2")

TAKES_FOREIGN_OPTIONS = Releases(23, 26)  # In `additional_config`. Later ones raise on them.
DRAWS_NOISE_AHEAD = Releases(23, 24)  # The option `enable_async_exponential`.
LEAVES_DRAFTER_SP_TO_THE_PROPOSER = Releases(23, 26)  # Later, each draft model does its own.
HAS_LENGTH_BY_BATCH_SIZE = Releases(24)  # The option `num_speculative_tokens_per_batch_size`.
PADS_NEW_REQUESTS = Releases(25)  # With placeholder drafts, for a uniform step.
SAMPLES_DRAFTS = Releases(27, runner="v1")  # Under draft_sample_method="probabilistic".
TELLS_THE_PROPOSER_ITS_LENGTH = Releases(27, runner="v1")
SKIPS_DRAFTS_AT_THE_LIMIT = Releases(27, runner="v1")  # Of the target's context, or the drafter's.
IGNORES_THINKING_BUDGETS = Releases(23, 26)
KEEPS_ACCEPTED_COUNTS_IN_THE_BATCH = Releases(24, 26)  # Also under asynchronous scheduling.
KEEPS_LORA_GRAPH_TASKS_APART = Releases(26, 26)
KEEPS_A_WINDOWED_MODELS_TABLES = Releases(24, 26)  # A replay reads those of the capture.
HAS_MOONCAKE_SESSIONS = Releases(28)  # In which the KV pool writes an object layer by layer.
MAY_SAVE_LAYERS_AFTER_THE_STEP = Releases(26)
KEEPS_GQA_TASKS_IN_THEIR_GRAPH = Releases(29)
HAS_A_DEVICE_CONFIG_MODULE = Releases(27)  # With `is_310p`.
HAS_GENERATION_ERROR_IN_EXCEPTIONS = Releases(29)
CUTS_DRAFTS_BY_GRAMMAR = Releases(23, runner="v1")  # Later hosts verify them under its mask.
DRAFTS_IN_DSPARKS_VOCABULARY = Releases(30, runner="v1")  # By `compute_draft_logits`.
DISCOUNTS_REJECTED_TOKENS_ON_DEVICE = Releases(30, runner="v1")  # In later draft steps' lengths.
