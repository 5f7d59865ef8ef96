"""Extends the worker that the host or the user chose, which then extends its runner."""

from typing import Any

from ascend_spec.hosts.host_check import check_state, load
from ascend_spec.hosts.patching import Mixin, adopt, override
from ascend_spec.hosts.plan import Plan
from ascend_spec.hosts.releases import adapter_name


class SpecWorker(Mixin):
    HOST = "vllm_ascend.worker.worker:NPUWorker"

    @override
    def init_device(self) -> None:
        super().init_device()
        # Not imported at the top: the host patches what it imports when it builds the worker.
        adopt(self.model_runner, load(f"{__package__}.{adapter_name()}.runner").SpecRunner)
        self.model_runner.attach(Plan.of(self.vllm_config))

    @override
    def initialize_from_config(self, *args: Any, **kwargs: Any) -> None:
        super().initialize_from_config(*args, **kwargs)
        self.model_runner.start_sampling_by_choice()
        # With the KV cache, the last of what a step reads has come to exist.
        check_state(*self.model_runner.extended_parts())
