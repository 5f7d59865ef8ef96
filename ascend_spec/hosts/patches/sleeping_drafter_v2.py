"""Keeps the drafter in CPU memory during a sleep at level 2, by the host's own option for that.

By default the host discards its weights, and a reload brings back the target's alone.
"""

from vllm_ascend.worker.worker import NPUWorker

from ascend_spec.hosts.patching import set_existing_attrs
from ascend_spec.hosts.worker.state import WorkerWrapper


class KeepsTheDrafter(WorkerWrapper):
    HOST = NPUWorker

    def fits(self) -> bool:
        """Leaves the choice to a command that names any of the drafter's parameters."""
        kept = self.host.model_config.sleep_preserve_parameter_names
        return not any(pattern.startswith("draft.") for pattern in kept)

    def attach(self) -> None:
        kept = self.host.model_config.sleep_preserve_parameter_names
        names = [*kept, "draft.*"]
        set_existing_attrs(self.host.model_config, sleep_preserve_parameter_names=names)
