"""Makes a full graph give each attention layer its own block table.

The host pairs the captured layers with a step's metadata by their order. With several cache groups
the drafter's layer gets in between, so later layers read another group's blocks. The host can pair
them by name, but does so only for Gemma 4.
"""

from vllm_ascend.attention.attention_v1 import AscendAttentionBackendImpl
from vllm_ascend.worker.model_runner_v1 import NPUModelRunner

from ascend_spec.hosts.patching import set_existing_attrs
from ascend_spec.hosts.worker.state import WorkerWrapper


class ReplaysByName(WorkerWrapper):
    HOST = NPUModelRunner

    def fits(self) -> bool:
        return len(self.host.kv_cache_config.kv_cache_groups) > 1 and bool(self._attentions())

    def attach(self) -> None:
        for attention in self._attentions():
            set_existing_attrs(attention, _use_layer_aware_fia_graph_replay=True)

    def _attentions(self) -> list[AscendAttentionBackendImpl]:
        layers = self.host.compilation_config.static_forward_context.values()
        parts = (getattr(layer, "impl", None) for layer in layers)
        return [part for part in parts if isinstance(part, AscendAttentionBackendImpl)]
