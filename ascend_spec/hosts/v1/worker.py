"""The extended worker, and the name that the config gives to it."""

from contextlib import nullcontext
from typing import Any

from ascend_spec.hosts.log import muted
from ascend_spec.hosts.patching import override, resolve_extension
from ascend_spec.hosts.plan import Plan
from ascend_spec.hosts.worker import SpecWorker


class V1Worker(SpecWorker):
    @override
    def init_device(self) -> None:
        """Building the runner warns that min_p and logit_bias do not work with speculation."""
        hide_outdated_warning = muted("vllm.v1.sample.logits_processor", "build_logitsprocs")
        with hide_outdated_warning if Plan.of(self.vllm_config).serves_sampling else nullcontext():
            super().init_device()

    @override
    def execute_dummy_batch(self) -> None:
        with self.model_runner.idle_step():
            super().execute_dummy_batch()


def __getattr__(name: str) -> Any:
    return resolve_extension(name, V1Worker)
