"""Reports what the plugin would do with a whole `vllm serve` command. No weights are loaded."""

from collections.abc import Iterator
from typing import Any

from ascend_spec.options import KEY, ConfigError
from ascend_spec.tools import one_line
from ascend_spec.tools.doctor import NEVER_RUN, Finding


def check_command(engine_args: Any) -> Iterator[Finding]:
    from ascend_spec.hosts import traits
    from ascend_spec.hosts.planning.features import not_guarded, tested_and_untried
    from ascend_spec.hosts.planning.plan import Plan
    from ascend_spec.hosts.planning.storage import OFF_BECAUSE, recall

    try:
        config = engine_args.create_engine_config()
    except Exception as error:  # vLLM and the host refuse a config in many ways.
        cause = _first_cause(error)
        topic = "refused" if isinstance(cause, ConfigError) else "refused by the host"
        yield Finding("problem", topic, one_line(cause))
        return
    if (plan := Plan.of(config)) is None:
        why = recall(config, OFF_BECAUSE) or f"{KEY} is off or idle"
        yield Finding("warning", "served", f"nothing: the stock host runs, as {why}")
        return

    served = [f"sampling and verification ({plan.requested_rule})"] if plan.serves_sampling else []
    delegated = [] if plan.serves_sampling else ["sampling"]
    if (speculative := config.speculative_config) is not None:
        if plan.extends_drafter and plan.serves_sampling:
            why = f" because of {plan.argmax_because}" if plan.argmax_because else ""
            served.append(f"{plan.draft_mode.value} {speculative.method} drafts{why}")
        else:
            delegated.append(f"{speculative.method} drafts")
    if plan.drafter_sp:
        served.append("the drafter's sequence parallelism")
    if plan.lengths:
        served.append("the draft-length schedule")
    yield Finding("ok", "served", ", ".join([*served, "the NaN guard"]))
    if delegated:
        yield Finding("ok", "delegated", ", ".join(delegated))
    yield from (Finding("warning", "plan", warning) for warning in plan.warnings)
    transfer = config.kv_transfer_config
    is_a_decode_node = transfer is not None and transfer.is_kv_consumer
    if plan.ranks_share_a_length and is_a_decode_node and traits.V1_RUNNER.holds():
        from ascend_spec.hosts.planning.plan_v1 import refuse_a_captured_drafter

        try:
            refuse_a_captured_drafter(config, "MC2, which only this node's workers know of")
        except ConfigError as refusal:
            yield Finding("warning", "schedule", f"the start may be refused: {one_line(refusal)}")

    tested, untried = (", ".join(features) for features in tested_and_untried(config))
    yield Finding(
        "ok", "run in tests", f"{tested or 'none'}; on an emulated device, not all at once"
    )
    if untried:
        yield Finding("warning", NEVER_RUN, untried)
    if places := not_guarded(config):
        yield Finding("warning", "NaN guard", f"NaN can outlive its request in {', '.join(places)}")


def _first_cause(error: Exception) -> Exception:
    """Returns the error that a config's constructor raised, which pydantic wraps."""
    details = error.errors() if hasattr(error, "errors") else [{}]
    return details[0].get("ctx", {}).get("error", error)
