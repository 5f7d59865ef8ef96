"""Draws a seed for each request as it reaches the scheduler, so that batching cannot change it."""

import random

from vllm.config import VllmConfig
from vllm.v1.request import Request

from ascend_spec.hosts.messages import with_drawn_seed
from ascend_spec.hosts.patching import write


class SeedSource:
    def __init__(self, vllm_config: VllmConfig, is_offline: bool) -> None:
        # A server ignores --seed: replicas share their command, and would repeat each other.
        seed, engine = (
            vllm_config.model_config.seed,
            vllm_config.parallel_config.data_parallel_index,
        )
        self._random = random.Random(f"{seed} {engine}" if is_offline else None)

    def give_seed_to(self, request: Request) -> None:
        if (params := request.sampling_params) is not None and params.seed is None:
            write(request, sampling_params=with_drawn_seed(params, self._random.getrandbits(63)))
