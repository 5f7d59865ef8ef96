"""What the plugin does for one engine. Every process derives it from vLLM's config alone."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from vllm.config import VllmConfig

from ascend_spec.backends import choose_backend
from ascend_spec.hosts.log import logger
from ascend_spec.hosts.versions import installed
from ascend_spec.ops.interface import Backend, Method
from ascend_spec.options import KEY, Options

if TYPE_CHECKING:
    Mixin = Any  # The base is a host class that is known only at run time.
else:
    Mixin = object


def given_options(vllm_config: VllmConfig) -> Any:
    return vllm_config.additional_config.get(KEY, {})


def options_of(vllm_config: VllmConfig) -> Options:
    return Options.parse(given_options(vllm_config))


@dataclass(frozen=True, kw_only=True)
class Plan:
    options: Options
    method: Method
    own_sampler: bool
    sampled_drafts: bool
    warnings: tuple[str, ...]

    def start_backend(self, vllm_config: VllmConfig, device: torch.device) -> Backend:
        model, wanted = vllm_config.model_config, self.options.backend
        wanted = wanted if self.own_sampler else "torch"
        choice = choose_backend(wanted, model.get_vocab_size(), model.dtype, device)
        if choice.warning:
            logger.warning("%s: %s", KEY, choice.warning)
        return choice.backend

    def announce(self, proposer: str, sampler: str, backend: str) -> None:
        for warning in self.warnings:
            logger.warning("%s: %s", KEY, warning)
        logger.info(
            "%s %s on vllm-ascend %s: proposer=%s, sampler=%s, backend=%s",
            KEY,
            installed("ascend-spec"),
            installed("vllm-ascend"),
            proposer,
            sampler,
            backend,
        )
