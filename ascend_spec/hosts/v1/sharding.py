"""The option `sharded_sampling`: each rank receives the whole rows of its own requests alone."""

from torch import Tensor, nn
from vllm.model_executor.layers.logits_processor import LogitsProcessor

from ascend_spec.hosts.patching import Stock, override, wrap
from ascend_spec.options import ConfigError
from ascend_spec.step.sharding import Shard


class ShardedLogits:
    """While it has a shard, the target's logits are exchanged, and not gathered."""

    HOST = "vllm.model_executor.layers.logits_processor:LogitsProcessor"

    def __init__(self, model: nn.Module) -> None:
        self._shard: Shard | None = None
        heads = [module for module in model.modules() if isinstance(module, LogitsProcessor)]
        if len(heads) != 1:
            raise ConfigError(
                f"sharded_sampling needs a model with one logits processor, and this has "
                f"{len(heads)}. Remove the option."
            )
        wrap(heads[0], self)

    def exchange_for(self, shard: Shard | None) -> None:
        self._shard = shard

    @override
    def _gather_logits(self, stock: Stock, logits: Tensor) -> Tensor:
        return stock(logits) if self._shard is None else self._shard.exchange(logits)
