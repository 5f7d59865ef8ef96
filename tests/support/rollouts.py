"""What a trainer does to an engine between rollouts."""

from functools import partial
from pathlib import Path

from safetensors.torch import load_file

from ascend_spec.hosts.releases import Releases
from tests.support import probes

SLEEPY = {"enable_sleep_mode": True, "additional_config": {"weight_nz_mode": 0}}
# The host then also frees its graphs and its communicators, and makes them anew on waking.
_CLEANUP = (
    {"enable_sleep_mode_extra_cleanup": True}
    if Releases(23, 26).holds()
    else {"rl_config": {"enabled": True, "sleep_mode_extra_cleanup": True}}
)
SLEEPY_WITH_CLEANUP = SLEEPY | {"additional_config": SLEEPY["additional_config"] | _CLEANUP}


def load_weights(worker, folder, of_drafter=False):
    """In place, as trainers do it."""
    from vllm.config import set_current_vllm_config

    model = probes.drafter_of(worker).model if of_drafter else worker.model_runner.get_model()
    with set_current_vllm_config(worker.vllm_config):
        model.load_weights(load_file(Path(folder, "model.safetensors")).items())


def reload_the_target(worker):
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader.utils import process_weights_after_loading

    runner = worker.model_runner
    if not (worker.model_config.is_moe and Releases(23, 23).holds()):
        runner.reload_weights()
        return
    # As it wakes, this release turns the experts back to their checkpoint's layout. They lose
    # their loader in that, and trainers put it back.
    for experts in (m for m in runner.get_model().modules() if hasattr(m, "w13_weight")):
        experts.w13_weight.weight_loader = experts.w2_weight.weight_loader = experts.weight_loader
    load_weights(worker, worker.model_config.model)
    with set_current_vllm_config(worker.vllm_config):
        process_weights_after_loading(runner.get_model(), worker.model_config, runner.device)


def sleep_and_reload(llm, level, new_drafter=None, mode="abort"):
    llm.sleep(level=level, mode=mode)
    llm.wake_up(tags=["weights"])
    llm.collective_rpc(reload_the_target)
    if new_drafter:
        llm.collective_rpc(load_weights, args=(new_drafter, True))
    llm.wake_up(tags=["kv_cache"])


def _nap(llm, level):
    llm.sleep(level=level, mode="keep")
    llm.wake_up()


def _nap_without_the_cache(llm):
    llm.release_kv_cache_memory()
    llm.wake_up(tags=["kv_cache"])
    llm.wake_up()


# Each form of sleep that keeps the requests under way, for an engine that is paused.
NAPS = {
    "level 0": partial(_nap, level=0),
    "level 1": partial(_nap, level=1),
    "level 2": partial(sleep_and_reload, level=2, mode="keep"),
}
if Releases(35).holds():
    NAPS["the cache alone"] = _nap_without_the_cache


def accepted_in_a_rollout(engine):
    """Two replies, and the drafts accepted in them. They repeat while the weights stay."""
    before = engine.metric("spec_decode_num_accepted_tokens")
    replies = engine.tokens(["abc", "dd"], [{"temperature": 0}, {"seed": 1, "top_k": 8}])
    return replies, engine.metric("spec_decode_num_accepted_tokens") - before
