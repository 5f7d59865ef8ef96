"""Defines all that passes between the frontend, the engine core and the workers, but the plan.

Between scheduler and worker, messages ride beside the host's fields, as its outputs are pickled.
The frontend's wire format is fixed, so there a report is JSON in a trace header of one output.
"""

import copy
import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple, TypedDict

import numpy as np
from vllm.sampling_params import SamplingParams
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.engine import EngineCoreOutput
from vllm.v1.outputs import ModelRunnerOutput

from ascend_spec.hosts.patching import set_existing_attrs
from ascend_spec.hosts.planning.plan import Plan
from ascend_spec.hosts.planning.storage import OFF_BECAUSE, PLAN, recall
from ascend_spec.ops.interface import Fault, Method
from ascend_spec.policy.schedule import Shape

CAUSES = {
    Fault.ALL_MASKED: "every token was masked, so none could be drawn",
    Fault.NAN: "the target model's logits held NaN",
    Fault.BAD_PARAMETER: "a sampling parameter was out of range",
}
# The engine core's method that a frontend calls once, with its client index, before any request.
# It returns an `EngineStatus`, or None if the plugin has stepped aside.
HANDSHAKE = "ascend_spec_handshake"
_STEP_CONFIG, _HEADER = "ascend_spec_step_config", "ascend-spec-report"
_DRAWN_SEED = "ascend_spec_seed"


def settled_plan(worker: Any) -> Plan | str:
    """Returns a started worker's plan, or why it stepped aside. The engine core sends this."""
    config = worker.vllm_config
    plan: Plan = recall(config, PLAN)
    return recall(config, OFF_BECAUSE) or (plan if plan.backend else "no worker started the plugin")


def with_drawn_seed(params: SamplingParams, seed: int) -> SamplingParams:
    """Returns a copy that carries a seed to the workers. Its request still counts as unseeded."""
    params = copy.copy(params)  # The `n` samples of one prompt share theirs.
    set_existing_attrs(params, extra_args={**(params.extra_args or {}), _DRAWN_SEED: seed})
    return params


def seed_of(params: SamplingParams) -> int:
    """Returns the request's own seed, or the one drawn for it. The host's dummy runs have none."""
    return (params.extra_args or {}).get(_DRAWN_SEED, 0) if params.seed is None else params.seed


@dataclass(frozen=True)
class LookupOrder:
    """Tells the workers whose contexts to keep, and where."""

    slots: Mapping[str, int]  # By request id.
    new_contexts: Mapping[int, np.ndarray]  # By slot: the tokens before this step's.
    replaceable: Collection[str] = ()  # The requests whose drafts a long match replaces.


@dataclass(frozen=True)
class SpecStepConfig:
    """Tells the workers what to do in one step, beyond what the host's scheduler says."""

    shape: Shape | None = None  # Of the drafts at the end of this step; None is the most.
    proposed: Shape | None = None  # This rank's wish, where ranks must share one shape.
    lookup: LookupOrder | None = None
    sampled_drafts: bool = True  # Under `DraftMode.ADAPTIVE`.
    rule: Method | None = None  # In the place of the configured one, while tuning.
    blocks_to_wipe: Sequence[int] = ()
    given_tokens: Mapping[str, int] = field(default_factory=dict)  # Not to be drawn; by request id.

    def given_tokens_by_index(self, req_ids: Sequence[str]) -> dict[int, int]:
        """Returns those of these requests, which may be one rank's share of the step."""
        given = self.given_tokens.items()
        return {req_ids.index(req_id): token for req_id, token in given if req_id in req_ids}


def step_config_of(step: SchedulerOutput) -> SpecStepConfig:
    return getattr(step, _STEP_CONFIG, SpecStepConfig())


def configure_step(step: SchedulerOutput, **changes: Any) -> None:
    setattr(step, _STEP_CONFIG, replace(step_config_of(step), **changes))


@dataclass(frozen=True)
class StepReport:
    """Tells the scheduler what a worker found in one step."""

    faults: Mapping[str, Fault] = field(default_factory=dict)  # By request id.
    nan_draft_rows: Collection[int] = ()  # Of the batch before, whose drafter ran after its report.
    agreed: Shape | None = None  # Where ranks must share one shape.
    replaced: Collection[str] = frozenset()  # Whose drafts in this step were all looked up.


class OutputWithReport(ModelRunnerOutput):
    """Copies the host's output, which on some releases has slots and so no room for a report."""

    def __init__(self, output: ModelRunnerOutput, report: StepReport) -> None:
        super().__init__(**{entry.name: getattr(output, entry.name) for entry in fields(output)})
        for name, value in getattr(output, "__dict__", {}).items():
            setattr(self, name, value)
        self.ascend_spec_report = report


def report_in(output: ModelRunnerOutput) -> StepReport | None:
    return getattr(output, "ascend_spec_report", None)


class LengthVote(NamedTuple):
    """Tells a MoE model's other data-parallel ranks this rank's draft lengths, at each step.

    It rides in further rows of the tensor that the host all-reduces anyway, because a collective of
    our own would add a round trip to every step. An idle rank orders and proposes nothing.
    """

    verified: int
    ordered: Shape = Shape(-1, -1)
    proposed: Shape = Shape(-1, -1)

    @property
    def is_busy(self) -> bool:
        return self.ordered.length >= 0


class EngineStatus(TypedDict):
    """Holds what the frontend's gauges show of one engine."""

    engine: str
    build: str  # Of the plugin.
    rule: str  # "host" if the host's sampler is kept, and then so is `backend`.
    backend: str
    draft_len: int
    lookup_drafts: int
    sampled_drafts: bool
    replaces_drafts: bool
    time_ratios: Mapping[str, Mapping[str, float]]  # As in the plan.
    setup: Mapping[str, str]  # By the names in `traffic.SETUP`.
    fallbacks: Sequence[str]


DraftCount = tuple[str, str, int, int]  # Kind of request, context, tokens accepted, drafts.
SourceCount = tuple[str, int, int]  # What made the draft tokens, their number, those accepted.


@dataclass(frozen=True)
class FrontendReport:
    """Tells the frontend what to count and show."""

    fault: int = 0  # Of the request whose output carries this report.
    nan_drafts: int = 0
    status: EngineStatus | None = None  # When it has changed.
    drafts: Sequence[DraftCount] = field(default_factory=list)
    engine: str = ""  # That made those drafts.
    by_source: Sequence[SourceCount] = field(default_factory=list)
    timed: Mapping[str, Sequence[float]] = field(default_factory=dict)  # By shape, under "auto".

    def post_in(self, carrier: EngineCoreOutput) -> None:
        headers = {**(carrier.trace_headers or {}), _HEADER: json.dumps(vars(self))}
        set_existing_attrs(carrier, trace_headers=headers)

    @staticmethod
    def take_from(carrier: EngineCoreOutput) -> "FrontendReport | None":
        if not carrier.trace_headers or _HEADER not in carrier.trace_headers:
            return None
        headers = dict(carrier.trace_headers)
        posted = json.loads(headers.pop(_HEADER))
        set_existing_attrs(carrier, trace_headers=headers or None)
        return FrontendReport(**posted)
