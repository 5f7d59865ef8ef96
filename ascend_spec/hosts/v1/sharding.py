"""Runs `sharded_sampling`: each rank receives the whole rows of its own requests alone."""

from typing import Any

from torch import Tensor
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm_ascend.worker.model_runner_v1 import NPUModelRunner

from ascend_spec.hosts.patching import Stock, Wrapper, override
from ascend_spec.hosts.v1.sampler import layout_in
from ascend_spec.options import ConfigError
from ascend_spec.step.sharding import Shard


class ShardedSampling(Wrapper):
    """Divides each step among the ranks. Attach it once the model is loaded."""

    HOST = NPUModelRunner
    shard: Shard | None = None
    is_exchanging = False

    def attach(self) -> None:
        heads = [m for m in self.host.get_model().modules() if isinstance(m, LogitsProcessor)]
        if len(heads) != 1:
            raise ConfigError(
                f"sharded_sampling needs a model with one logits processor, and this has "
                f"{len(heads)}. Remove the option."
            )
        _ExchangedLogits(heads[0], self).attach()
        super().attach()

    @override
    def _prepare_inputs(self, stock: Stock, *args: Any, **kwargs: Any) -> Any:
        prepared, device = stock(*args, **kwargs), self.host.device
        layout = layout_in(prepared[1], self.host.input_batch.num_reqs, device)
        self.shard, self.is_exchanging = Shard(layout, get_tp_group().device_group, device), True
        return prepared

    @override
    def sample_tokens(self, stock: Stock, *args: Any, **kwargs: Any) -> Any:
        self.is_exchanging = False  # Prompt logprobs and the drafter need every row.
        return stock(*args, **kwargs)


class _ExchangedLogits(Wrapper):
    HOST = LogitsProcessor

    def __init__(self, host: Any, sampling: ShardedSampling) -> None:
        super().__init__(host)
        self._sampling = sampling

    @override
    def _gather_logits(self, stock: Stock, logits: Tensor) -> Tensor:
        shard, is_exchanging = self._sampling.shard, self._sampling.is_exchanging
        return shard.exchange(logits) if shard and is_exchanging else stock(logits)
