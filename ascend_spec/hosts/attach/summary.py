"""Says in a few lines what the plugin does in a server that has started."""

from collections.abc import Mapping

from vllm.config import VllmConfig

from ascend_spec.build import VERSION
from ascend_spec.hosts.planning.common import host_varies_length
from ascend_spec.hosts.planning.features import not_guarded, tested_and_untried
from ascend_spec.hosts.planning.plan import Plan
from ascend_spec.hosts.releases import installed
from ascend_spec.options import KEY, OFF_SWITCH
from ascend_spec.policy.draft_mode import DraftMode

_SLOWER = 1.1  # A smaller ratio may be noise.


def summary_of(plan: Plan, vllm_config: VllmConfig) -> str:
    speculative, ours = vllm_config.speculative_config, plan.serves_sampling
    lines = {
        "K": _length(plan, vllm_config),
        "drafts": f"{speculative.method}, {_kind_of_draft(plan)}" if speculative else "none",
        "lookup": _lookup(plan),
        "rule": _rule(plan, bool(speculative)) if ours else "the host's",
        "back end": f"{plan.backend}, because {plan.backend_because}" if ours else "the host's",
        "patches": ", ".join(plan.patches) or "none",
    }
    if ours and plan.time_ratios:
        lines["time over the host's sampler's"] = "; ".join(
            f"{case} {_by_batch_size(ratios)}" for case, ratios in plan.time_ratios.items()
        )
    title = f"{KEY} {VERSION} on vllm-ascend {installed('vllm-ascend')} is on."
    return "\n".join([title, *(f"  {name}: {text}" for name, text in lines.items())])


def coverage_of(vllm_config: VllmConfig) -> str:
    """Returns the summary's last lines: which of this server's features our tests have run."""
    tested, untried = (", ".join(features) for features in tested_and_untried(vllm_config))
    lines = f"  tested without an NPU: {tested or 'none'}"
    if untried:
        lines += f"\n  untried: {untried}. Check this deployment with `ascend-spec qualify`."
    if places := not_guarded(vllm_config):
        lines += f"\n  NaN can outlive its request in: {', '.join(places)}"
    return lines


def slowness_warning(plan: Plan) -> str | None:
    """Returns a warning if the host's sampler was clearly faster in a case of the trial."""
    cases = [
        f"{case} requests ({_by_batch_size(slower)})"
        for case, ratios in plan.time_ratios.items()
        if (slower := {size: ratio for size, ratio in ratios.items() if ratio > _SLOWER})
    ]
    if not (cases and plan.serves_sampling):
        return None
    return (
        f"its sampler takes longer than the host's on this device for {' and '.join(cases)}. "
        "Sampled drafts may gain more than that. If most of your traffic is of that kind, compare "
        f"the server with {OFF_SWITCH}=0, the stock host. `ascend-spec qualify` does that."
    )


def _by_batch_size(ratios: Mapping[str, float]) -> str:
    return ", ".join(f"{ratio:.2f}x at batch {size}" for size, ratio in ratios.items())


def _length(plan: Plan, vllm_config: VllmConfig) -> str:
    if plan.auto_length:
        return f"0 to {plan.lengths[-1]}, whichever is fastest at the current load"
    if len(plan.lengths) > 1:
        return f"{plan.lengths[0]} to {plan.lengths[-1]}, by batch size"
    if not plan.lengths and host_varies_length(vllm_config):
        return f"up to {vllm_config.num_speculative_tokens}, by batch size"
    return str(plan.lengths[0] if plan.lengths else vllm_config.num_speculative_tokens)


def _lookup(plan: Plan) -> str:
    uses = []
    if plan.further_shapes:
        uses.append("after as many of the drafter's passes as is fastest")
    elif plan.lookup_drafts:
        uses.append(f"up to {plan.lookup_drafts} drafts after the drafter's {plan.num_passes}")
    if plan.rescues:
        uses.append("in the drafter's place if that fades")
    return ", and ".join(uses) or "off"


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
    return f"{kind}, with sequence parallelism" if plan.drafter_sp else kind


def _rule(plan: Plan, has_drafts: bool) -> str:
    rule: str = plan.requested_rule
    if has_drafts and plan.draft_mode is DraftMode.ADAPTIVE and rule != "coupled":
        rule += ", and coupled for requests with a seed, a grammar or no room in the draft cache"
    elif has_drafts and plan.draft_mode is DraftMode.ARGMAX and rule != "coupled":
        rule += ", and coupled for requests with a seed"
    return f"{rule}; sharded among the TP ranks" if plan.sharded else rule
