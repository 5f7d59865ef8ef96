"""Sends each step's faults to the scheduler with its tokens, at the cost of no further wait."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.distributed import get_pcp_group, get_tp_group
from vllm.v1.outputs import AsyncModelRunnerOutput, ModelRunnerOutput

from ascend_spec.hosts.messages import OutputWithReport, StepReport
from ascend_spec.hosts.patching import Mixin, inject_mixin, override
from ascend_spec.ops.interface import Fault
from ascend_spec.ops.torch_backend.forms import aten_sum
from ascend_spec.policy.schedule import Shape
from ascend_spec.step.faults import NanDrafts


class StepReporter:
    def __init__(self, max_num_reqs: int, device: torch.device, watches_drafter: bool) -> None:
        self.nan_drafts, self._watches_drafter = NanDrafts(max_num_reqs, device), watches_drafter
        self._agreed: Shape | None = None
        self._replaced: tuple[Sequence[str], list[Tensor]] = (), []
        self._add_report: Callable[[Any], Any] | None = None
        # Of two steps, since the KV pool may save a hybrid's state in the step after its own.
        self._faults: deque[Tensor] = deque(maxlen=2)
        self._passed_on: deque[Tensor] = deque(maxlen=2)

    def note_agreed(self, shape: Shape) -> None:
        self._agreed = shape

    def note_replaced(self, req_ids: Sequence[str], flags: Tensor) -> None:
        """Keeps whose drafts were replaced, for the report of the step that verifies them."""
        self._replaced = [*req_ids], [flags]

    def queue(self, faults: Tensor) -> None:
        """Starts the report's copy from the device. The host's wait for its tokens covers it."""
        self._faults.append(faults)
        (drafted, replaced), self._replaced, flags = self._replaced, ((), []), faults
        if self._watches_drafter:
            nan_drafts = self.nan_drafts.take(len(faults))
            flags = torch.cat([part.to(faults.dtype) for part in (faults, *replaced, nan_drafts)])
        on_cpu = flags.to("cpu", non_blocking=True)
        self._add_report = partial(_with_report, on_cpu, len(faults), drafted, self._agreed)

    def note_passed_on(self, outputs: Iterable[Tensor]) -> None:
        """Keeps the sums of what this stage's model gave. Every rank of the stage must call it."""
        sums = torch.stack([_summed(part) for part in outputs if part.is_floating_point()])
        for group in (get_tp_group(), get_pcp_group()):  # A rank may hold only some tokens.
            sums = group.all_reduce(sums)
        self._passed_on.append(sums)

    def met_nan(self) -> bool:
        """Returns whether the target or the drafter has just done so. It waits for the device."""
        if self._passed_on:
            return any(np.isnan(sums.cpu().numpy()).any() for sums in self._passed_on)
        in_logits = any(Fault.NAN in faults.cpu().numpy() for faults in self._faults)
        return bool(in_logits or self.nan_drafts.so_far().cpu().numpy().any())

    def send_with_empty_step(self, output: Any) -> Any:
        """Adds what the last step's drafter found, since no step with tokens may follow."""
        if not (self._watches_drafter and isinstance(output, ModelRunnerOutput)):
            return output
        return _with_report(self.nan_drafts.take(0).cpu(), 0, (), None, output)

    def send_with(self, output: Any) -> Any:
        """Returns the runner's output, or its promise of one, with any queued report added."""
        add_report, self._add_report = self._add_report, None
        if add_report is None or output is None:
            return output
        if isinstance(output, AsyncModelRunnerOutput):
            # It is not wrapped in another object, because the host tests the class of a promise.
            return inject_mixin(output, _ReportingPromise).finished_by(add_report)
        return add_report(output)


def _summed(part: Tensor) -> Tensor:
    """CANN first copies the input to the sum's dtype, which only fp16 needs, for its range."""
    dtype = torch.float32 if part.dtype == torch.float16 else None
    return aten_sum(part, [*range(part.dim())], dtype=dtype).float()


def _with_report(
    on_cpu: Tensor,
    num_reqs: int,
    drafted: Sequence[str],
    agreed: Shape | None,
    output: ModelRunnerOutput,
) -> ModelRunnerOutput:
    if not on_cpu.numpy().any() and agreed is None:
        return output
    faults, replaced, nan_drafts = np.split(on_cpu.numpy(), [num_reqs, num_reqs + len(drafted)])
    report = StepReport(
        faults={output.req_ids[row]: Fault(faults[row]) for row in faults.nonzero()[0]},
        nan_draft_rows=set(nan_drafts.nonzero()[0].tolist()),
        agreed=agreed,
        replaced={drafted[row] for row in replaced.nonzero()[0]},
    )
    return OutputWithReport(output, report)


class _ReportingPromise(Mixin):
    HOST = AsyncModelRunnerOutput

    def finished_by(self, add_report: Callable[[Any], Any]) -> "_ReportingPromise":
        self._add_report = add_report
        return self

    @override
    def get_output(self) -> ModelRunnerOutput:
        return self._add_report(super().get_output())
