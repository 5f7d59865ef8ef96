"""What the V1 runner needs at the door, beyond the checks of every host."""

from vllm.sampling_params import SamplingParams

from ascend_spec.hosts import traits
from ascend_spec.hosts.door import Door, refuse
from ascend_spec.hosts.log import logger
from ascend_spec.options import KEY

_HONOURS_BUDGETS = traits.HONOURS_THINKING_BUDGETS.holds()


class V1Door(Door):
    def _check(self, params: SamplingParams, prompt_len: int) -> None:
        super()._check(params, prompt_len)
        if self._model.enable_return_routed_experts and not (
            0 <= params.routed_experts_prompt_start < prompt_len
        ):
            refuse("routed_experts_prompt_start", f"must be from 0 to {prompt_len - 1}")
        if params.thinking_token_budget is not None and not _HONOURS_BUDGETS:
            logger.warning_once(
                "%s: thinking_token_budget has no effect before vllm-ascend 0.%d.",
                KEY,
                traits.HONOURS_THINKING_BUDGETS.first,
            )
