"""Extends the worker that the host or the user chose."""

from contextlib import nullcontext
from typing import Any

from ascend_spec.hosts.hooks import adopt, require_hooks, resolve_extension
from ascend_spec.hosts.log import muted
from ascend_spec.hosts.plan import Mixin
from ascend_spec.hosts.v1.hooks import HOOKS
from ascend_spec.hosts.v1.plan import make_plan


class SpecWorker(Mixin):
    def init_device(self) -> None:
        require_hooks(HOOKS)
        # Not at the top: the host patches what these import when it constructs the worker.
        from ascend_spec.hosts.v1.runner import SpecRunner

        plan = make_plan(self.vllm_config)
        untrue = muted("vllm.v1.sample.logits_processor", "min_p and logit_bias")
        with untrue if plan.own_sampler else nullcontext():
            super().init_device()
        adopt(self.model_runner, SpecRunner)
        self.model_runner.attach(plan)


def __getattr__(name: str) -> Any:
    return resolve_extension(name, SpecWorker)
