"""Extends whichever worker the host or the user chose, and through it the model runner."""

from collections.abc import Callable, Sequence
from typing import Any

from vllm.distributed import get_pp_group
from vllm.distributed.kv_transfer import get_kv_transfer_group, has_kv_transfer_group
from vllm_ascend.worker.worker import NPUWorker

from ascend_spec.hosts.patching import Mixin, inject_mixin, override
from ascend_spec.hosts.planning.common import ranks_draft_in_step
from ascend_spec.hosts.planning.plan import Plan
from ascend_spec.hosts.worker.device import free_memory
from ascend_spec.hosts.worker.state import SpecState
from ascend_spec.hosts.worker.votes import announce_a_draft_sampler
from ascend_spec.ops.interface import Backend
from ascend_spec.policy.draft_mode import DraftMode

ApplyPatches = Callable[[Plan, Sequence[object], SpecState], Plan]


class SpecWorker(Mixin):
    HOST = NPUWorker

    def attach(self, plan: Plan, backend: Backend, runner_mixin: Any, patch: ApplyPatches) -> None:
        """Builds the plugin's state, and extends the runner with `runner_mixin`."""
        runner, self._spec_patch = self.model_runner, patch
        self.spec_state = SpecState(
            plan,
            backend,
            self.vllm_config,
            max_num_reqs=runner.max_num_reqs,
            device=runner.device,
            token_dtype=runner_mixin.TOKEN_DTYPE,
        )
        self._spec_runner = inject_mixin(runner, runner_mixin)
        self._spec_runner.attach(self.spec_state, self)

    @override
    def initialize_from_config(self, *args: Any, **kwargs: Any) -> None:
        """Finishes the start once the KV cache exists, and stores the settled plan."""
        super().initialize_from_config(*args, **kwargs)
        state = self.spec_state
        # Only now, so that the KV cache is as large as on the stock host.
        if state.plan.draft_mode is DraftMode.ADAPTIVE and get_pp_group().is_last_rank:
            state.sample_drafts_within(free_memory())
        if state.draft_sampler is not None and ranks_draft_in_step(self.vllm_config):
            announce_a_draft_sampler()
        if (state.plan.has_lookup_shapes or state.plan.rescues) and get_pp_group().is_last_rank:
            state.start_lookup(free_memory())
        connectors = _parts_of(get_kv_transfer_group()) if has_kv_transfer_group() else []
        targets = [self, *self._spec_runner.patch_targets(), *connectors]
        self._spec_patch(state.plan, targets, state).store_in(self.vllm_config)


def _parts_of(connector: object) -> list[object]:
    inner = getattr(connector, "_connectors", ())  # Those of a `MultiConnector`.
    own = getattr(connector, "connector_worker", None)
    return [connector, own, *(part for each in inner for part in _parts_of(each))]
