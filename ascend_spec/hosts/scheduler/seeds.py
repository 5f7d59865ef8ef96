"""Gives each request a seed as it arrives, and keeps its text from depending on the scheduling."""

import random
from collections.abc import Mapping

from vllm.config import VllmConfig
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

from ascend_spec.hosts.messages import configure_step, step_config_of, with_drawn_seed
from ascend_spec.hosts.patching import set_existing_attrs
from ascend_spec.hosts.planning.plan import Plan
from ascend_spec.policy.draft_mode import DraftMode


class SeedSource:
    def __init__(self, vllm_config: VllmConfig, is_offline: bool) -> None:
        # A server ignores --seed: replicas share their command, and would repeat each other.
        seed = vllm_config.model_config.seed
        engine = vllm_config.parallel_config.data_parallel_index
        self._random = random.Random(f"{seed} {engine}" if is_offline else None)

    def give_seed_to(self, request: Request) -> None:
        if (params := request.sampling_params) is not None and params.seed is None:
            seeded = with_drawn_seed(params, self._random.getrandbits(63))
            set_existing_attrs(request, sampling_params=seeded)


class PreemptionReplayer:
    """Keeps a seeded request's text across a preemption, under the rules where drafts shape it.

    The host resumes with a step that has no drafts, and so with other random numbers. Here that
    step gives the request's last token again, unseen, and the next step has the dropped drafts.
    """

    def __init__(self, plan: Plan, pipeline_stages: int) -> None:
        drafts_shape_text = (
            plan.draft_mode is DraftMode.SAMPLED and plan.effective_rule != "coupled"
        )
        # In a pipeline, an output from before the preemption may arrive after the resumption.
        self._is_on = drafts_shape_text and pipeline_stages == 1
        self._taken_back: dict[str, int] = {}
        self._repeats: set[str] = set()

    def take_back_if_preempted(self, request: Request) -> None:
        """Removes a preempted request's last token, to be given again when it resumes."""
        params = request.sampling_params
        if (
            self._is_on
            and request.status == RequestStatus.PREEMPTED
            and params.seed is not None
            and params.temperature > 0
            and request.num_output_tokens
            and not (request.resumable or request.request_id in self._taken_back)
        ):
            request._all_token_ids.pop()
            self._taken_back[request.request_id] = request._output_token_ids.pop()

    def give_tokens_again(self, step: SchedulerOutput, requests: Mapping[str, Request]) -> None:
        """Tells the workers the token of each request that this step recomputes."""
        given = {}
        for request_id, token_id in [*self._taken_back.items()]:
            request: Request | None = requests.get(request_id)
            scheduled = step.num_scheduled_tokens.get(request_id)
            if request is None:
                del self._taken_back[request_id]
            elif scheduled and request.num_computed_tokens - scheduled < request.num_tokens:
                given[request_id] = token_id
        if given:
            configure_step(step, given_tokens=given)

    def note_repeats(self, step: SchedulerOutput, output: ModelRunnerOutput) -> None:
        """Notes whose token this step repeats, and drops the prompt logprobs that they have had."""
        self._repeats = set(step_config_of(step).given_tokens)
        for request_id in self._repeats:
            output.prompt_logprobs_dict.pop(request_id, None)
            getattr(output, "prompt_token_id_logprobs_dict", {}).pop(request_id, None)

    def before_output(self, request: Request) -> bool:
        """Returns whether the request's output in this step is a repeat that its client has."""
        token_id = self._taken_back.pop(request.request_id, None)
        is_repeat = request.request_id in self._repeats
        if token_id is not None and not is_repeat:  # This output was under way at the preemption.
            request.append_output_token_ids(token_id)
        return is_repeat
