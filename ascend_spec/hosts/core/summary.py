"""Says in a few lines what the plugin does in a server that has started."""

from vllm.config import VllmConfig

from ascend_spec.draft_mode import DraftMode
from ascend_spec.hosts.attach.plan import Plan
from ascend_spec.hosts.attach.planning import host_varies_length
from ascend_spec.hosts.attach.releases import installed
from ascend_spec.options import KEY


def summary_of(plan: Plan, vllm_config: VllmConfig) -> str:
    speculative, ours = vllm_config.speculative_config, plan.serves_sampling
    lines = {
        "K": _length(plan, vllm_config),
        "drafts": f"{speculative.method}, {_kind_of_draft(plan)}" if speculative else "none",
        "rule": _rule(plan, bool(speculative)) if ours else "the host's",
        "back end": f"{plan.backend}, because {plan.backend_because}" if ours else "the host's",
        "patches": ", ".join(plan.patches) or "none",
    }
    title = f"{KEY} {installed('ascend-spec')} on vllm-ascend {installed('vllm-ascend')} is on."
    return "\n".join([title, *(f"  {name}: {text}" for name, text in lines.items())])


def _length(plan: Plan, vllm_config: VllmConfig) -> str:
    if plan.auto_length:
        return f"0 to {plan.lengths[-1]}, whichever is fastest at the current load"
    if len(plan.lengths) > 1:
        return f"{plan.lengths[0]} to {plan.lengths[-1]}, by batch size"
    if not plan.lengths and host_varies_length(vllm_config):
        return f"up to {vllm_config.num_speculative_tokens}, by batch size"
    return str(plan.lengths[0] if plan.lengths else vllm_config.num_speculative_tokens)


def _kind_of_draft(plan: Plan) -> str:
    kind = plan.draft_mode.value
    if not (plan.extends_drafter and plan.serves_sampling):
        kind = "as the host makes them"
    elif len(plan.kinds_of_draft) > 1:
        kind += ", whichever is faster"
    elif plan.draft_mode is DraftMode.ADAPTIVE:
        kind = "sampled, as this engine is offline"
    elif plan.argmax_because:
        kind += f" because of {plan.argmax_because}"
    return kind + ", with sequence parallelism" * plan.drafter_sp


def _rule(plan: Plan, has_drafts: bool) -> str:
    rule: str = plan.method
    if has_drafts and plan.draft_mode is not DraftMode.SAMPLED and rule != "coupled":
        rule += ", and coupled for requests with a seed"
    return rule + "; sharded among the TP ranks" * plan.sharded
