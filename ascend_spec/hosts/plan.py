"""What the plugin does for one engine. Every process derives it from vLLM's config alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from vllm.config import VllmConfig

from ascend_spec.backends import choose_backend
from ascend_spec.checks import MAX_ROWS
from ascend_spec.hosts.log import logger
from ascend_spec.hosts.versions import installed
from ascend_spec.ops.interface import Backend, Method
from ascend_spec.ops.noise import MAX_DRAFTS, MAX_VOCAB
from ascend_spec.ops.torch_backend import TorchBackend
from ascend_spec.options import KEY, OFF_SWITCH, ConfigError, Options
from ascend_spec.schedule import DraftLenSchedule

if TYPE_CHECKING:
    Mixin = Any  # The base is a host class that is known only at run time.
else:
    Mixin = object


def given_options(vllm_config: VllmConfig) -> Any:
    return vllm_config.additional_config.get(KEY, getattr(vllm_config, KEY, {}))


def options_of(vllm_config: VllmConfig) -> Options:
    return Options.parse(given_options(vllm_config))


def checked_schedule(vllm_config: VllmConfig) -> DraftLenSchedule | None:
    schedule, limit = options_of(vllm_config).draft_len_schedule, vllm_config.num_speculative_tokens
    if schedule is not None and vllm_config.speculative_config is None:
        raise ConfigError("draft_len_schedule needs a drafter. Add --speculative-config.")
    if schedule is not None and schedule.longest > limit:
        raise ConfigError(
            f"draft_len_schedule asks for {schedule.longest} drafts, but num_speculative_tokens "
            f"is {limit}. Raise that, or shorten the schedule."
        )
    return schedule


@dataclass(frozen=True, kw_only=True)
class Plan:
    options: Options
    method: Method
    own_sampler: bool
    sampled_drafts: bool
    warnings: tuple[str, ...]

    def start_backend(self, vllm_config: VllmConfig, device: torch.device) -> Backend:
        if not self.own_sampler:
            return TorchBackend()  # It will not run, so it needs no check.
        model, wanted = vllm_config.model_config, self.options.backend
        choice = choose_backend(wanted, model.get_vocab_size(), model.dtype, device)
        if choice.warning:
            logger.warning("%s: %s", KEY, choice.warning)
        return choice.backend

    def announce(
        self, drafter: object, traits: Sequence[str], sampler: object, backend: Backend
    ) -> None:
        for warning in self.warnings:
            logger.warning("%s: %s", KEY, warning)
        logger.info(
            "%s %s on vllm-ascend %s: proposer=%s, sampler=%s, backend=%s",
            KEY,
            installed("ascend-spec"),
            installed("vllm-ascend"),
            "none" if drafter is None else f"{type(drafter).__name__} ({', '.join(traits)})",
            f"{type(sampler).__name__} ({self.method})" if self.own_sampler else "the host's",
            backend.name if self.own_sampler else "the host's",
        )


def plan_for(
    vllm_config: VllmConfig,
    *,
    host_only: str | None,  # A feature in use that only the host's sampler has.
    block_by: str | None,  # The host's option that asks for block verification.
    obstacle: str | None,  # What keeps the plugin from sampling the drafts.
) -> Plan:
    options, given = options_of(vllm_config), given_options(vllm_config)
    speculative, method, warnings = vllm_config.speculative_config, options.verification, []
    _check_limits(vllm_config)
    if host_only:
        warnings.append(yield_to_host(vllm_config, host_only))
    elif block_by:
        if given.get("verification", "block") != "block":
            raise ConfigError(
                f'{block_by} means verification="block", but verification is "{method}". '
                "Remove one of the two."
            )
        method = "block"

    sampled = speculative is not None and speculative.draft_sample_method == "probabilistic"
    if sampled and obstacle and not host_only:
        warnings.append(f'draft_sample_method="probabilistic" has no effect with {obstacle}.')
    elif speculative is not None and method != "standard" and not (sampled or obstacle):
        warnings.append(
            f'verification="{method}" accepts more with draft_sample_method="probabilistic".'
        )
    return Plan(
        options=options,
        method=method,
        own_sampler=not host_only,
        sampled_drafts=sampled and not (obstacle or host_only),
        warnings=tuple(warnings),
    )


def yield_to_host(vllm_config: VllmConfig, feature: str) -> str:
    """The warning for keeping the host's sampler, unless an option rules that out."""
    if asked := [
        name for name in ("verification", "backend") if name in given_options(vllm_config)
    ]:
        raise ConfigError(
            f"option {asked[0]} needs the plugin's sampler, but {feature} needs the host's. "
            "Remove one of the two."
        )
    return f"keeping the host's sampler, because only it does {feature}."


def _check_limits(vllm_config: VllmConfig) -> None:
    depth = vllm_config.num_speculative_tokens
    for name, value, limit in (
        ("num_speculative_tokens", depth, MAX_DRAFTS),
        ("the vocabulary", vllm_config.model_config.get_vocab_size(), MAX_VOCAB),
        (
            "max_num_seqs x (K + 1)",
            vllm_config.scheduler_config.max_num_seqs * (depth + 1),
            MAX_ROWS,
        ),
    ):
        if value > limit:
            raise ConfigError(
                f"{name} may be {limit:,} at most, got {value:,}. "
                f"Set {OFF_SWITCH}=0 to run the stock host."
            )
