"""Extends the worker that the host or the user chose."""

from typing import Any

from ascend_spec.hosts.hooks import adopt, require_hooks, resolve_extension
from ascend_spec.hosts.plan import Mixin
from ascend_spec.hosts.v2.hooks import HOOKS
from ascend_spec.hosts.v2.plan import make_plan


class SpecWorker(Mixin):
    def init_device(self) -> None:
        super().init_device()
        require_hooks(HOOKS)
        # Not at the top: the host patches what this imports when it constructs the worker.
        from ascend_spec.hosts.v2.runner import SpecRunner

        adopt(self.model_runner, SpecRunner)
        self.model_runner.attach(make_plan(self.vllm_config))


def __getattr__(name: str) -> Any:
    return resolve_extension(name, SpecWorker)
