"""Starts the plugin in a worker, if every rank of the engine can serve."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any

from vllm.config import set_current_vllm_config
from vllm.distributed import get_pp_group, get_tp_group

from ascend_spec.hosts import patches
from ascend_spec.hosts.attach.fallback import step_aside, trying_to_serve
from ascend_spec.hosts.attach.host_check import check_host
from ascend_spec.hosts.log import logger, muted
from ascend_spec.hosts.patching import Stock, inject_mixin
from ascend_spec.hosts.planning.plan import Plan
from ascend_spec.hosts.planning.storage import OFF_BECAUSE, PLAN, recall
from ascend_spec.hosts.releases import adapter_name
from ascend_spec.hosts.worker.device import device_has_nan, first_among_ranks, of_all_ranks
from ascend_spec.ops.torch_backend import TorchBackend
from ascend_spec.options import KEY, CannotServe
from ascend_spec.trial.backends import Choice, NoBackend, choose_backend
from ascend_spec.trial.warmup import WarmupSpec


def start(stock: Stock, wrapper: Any) -> None:
    """Wraps `init_device`, which builds the model runner. No weights are loaded yet."""
    config = wrapper.vllm_config
    plan: Plan | None = recall(config, PLAN)
    if plan is None:
        stock(wrapper)
        return
    # Building a V1 runner warns that min_p and logit_bias do not work with speculation.
    outdated_warning = muted("vllm.v1.sample.logits_processor", "build_logitsprocs")
    with outdated_warning if Plan.of(config) and plan.serves_sampling else nullcontext():
        stock(wrapper)
    worker = wrapper.worker
    with set_current_vllm_config(config):
        try:
            runner_mixin, has_nan = _on_all_ranks(lambda: _check(worker, plan))
            choice = _on_all_ranks(lambda: _choose_backend(worker, plan, runner_mixin, has_nan))
        except CannotServe as error:
            step_aside(config, error)  # The engine core asks for the cause, and logs it.
            return
        settled = replace(_with_choice(plan, choice), guards_nan=has_nan)
        if not has_nan:
            settled = settled.warning("the NaN guard is off, because this device produces no NaN.")
            settled = settled.falling_back("nan_guard")
        from ascend_spec.hosts.worker.worker import SpecWorker

        backend = choice.backend if isinstance(choice, Choice) else TorchBackend()
        patch = partial(patches.apply, "worker")
        inject_mixin(worker, SpecWorker).attach(settled, backend, runner_mixin, patch)


def _on_all_ranks(attempt: Callable[[], Any]) -> Any:
    """Returns the result, or raises `CannotServe` on every rank if any rank could not serve."""
    cause = None
    try:
        with trying_to_serve():
            result = attempt()
    except CannotServe as error:
        cause = error.cause
    if cause := first_among_ranks(cause, all_stages=True):
        raise CannotServe(cause)
    return result


def _check(worker: Any, plan: Plan) -> tuple[type, bool]:
    """Checks the host, and returns the runner's mixin and whether the device has NaN."""
    # A worker whose engine core has stepped aside still takes part, to tell those of other nodes.
    if cause := recall(worker.vllm_config, OFF_BECAUSE):
        raise CannotServe(cause)
    runner, ours = worker.model_runner, f"ascend_spec.hosts.{adapter_name()}.runner"
    drafter = getattr(runner, "drafter", None) or getattr(runner, "speculator", None)
    live = [worker, runner, drafter if plan.extends_drafter else None]
    modules = ["ascend_spec.hosts.worker.worker", ours, *patches.modules_in("worker", plan.patches)]
    check_host(modules, live)
    mixin = import_module(ours).SpecRunner
    if not isinstance(runner, mixin.HOST):
        raise CannotServe(f"the model runner {type(runner).__name__} is not the one it extends")
    return mixin, device_has_nan()


def _choose_backend(worker: Any, plan: Plan, runner_mixin: Any, has_nan: bool) -> Choice | str:
    """Returns the choice, or why no back end can serve."""
    if not plan.serves_sampling:
        return Choice(TorchBackend(), "nothing uses it")
    model, compilation = worker.vllm_config.model_config, worker.vllm_config.compilation_config
    warmup = WarmupSpec(
        method=plan.effective_rule,
        draft_mode=plan.draft_mode,
        draft_dtype=model.dtype,
        drafts_in_graphs=compilation.cudagraph_mode.has_full_cudagraphs(),
        grammar_masks=runner_mixin.MASKS_GRAMMARS,
        lookup="required" if plan.lookup_drafts else "optional" if plan.rescues else "never",
        token_dtype=runner_mixin.TOKEN_DTYPE,
    )
    try:
        return choose_backend(
            plan.wanted_backend,
            model.get_vocab_size(),
            model.head_dtype,
            worker.model_runner.device,
            has_nan=has_nan,
            warmup=warmup,
            samplers=f"ascend_spec.hosts.{adapter_name()}.standalone",
            log=_log_once_a_replica,
            of_all_ranks=of_all_ranks,
        )
    except NoBackend as error:
        if plan.sampler_option:
            raise
        return error.cause


def _with_choice(plan: Plan, choice: Choice | str) -> Plan:
    """Returns the plan with its back end. Without one, all but the sampler still serves."""
    if cause := first_among_ranks(choice if isinstance(choice, str) else None, all_stages=True):
        return replace(plan, backend="host").without_our_sampler(cause)
    assert isinstance(choice, Choice)
    plan = replace(plan, backend=choice.backend.name, backend_because=choice.because)
    plan = replace(plan, time_ratios=choice.time_ratios)
    if cause := first_among_ranks(choice.lookup_failure, all_stages=True):
        plan = replace(plan, further_shapes=(), rescues=False).falling_back("lookup")
        plan = plan.warning(f"no drafts are looked up, because that failed its check ({cause}).")
    return plan.falling_back("kernels").warning(choice.warning) if choice.warning else plan


def _log_once_a_replica(message: str) -> None:
    if get_pp_group().is_last_rank and get_tp_group().is_first_rank:
        logger.info("%s: %s", KEY, message)
