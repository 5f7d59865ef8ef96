"""In each family's caches, a wipe zeroes all of its blocks and nothing else."""

import pytest
from torch.utils._pytree import tree_leaves

from tests.support.engine import Engine, sampling_params
from tests.support.host import oldest_and_newest, on_v2
from tests.support.shapes import PROMPTS, drafting, model_args
from tests.support.steering import scheduler_of

pytestmark = [pytest.mark.extended, oldest_and_newest]


def nonzero_after_wiping(worker, block_ids):
    """Returns the count of the caches' elements that are not 0."""
    runner, state = worker.model_runner, worker.spec_state
    state.begin_step(type(state.step_config)(blocks_to_wipe=block_ids))
    state.wipe_blocks(runner, runner.kv_cache_config.num_blocks)
    layers = worker.vllm_config.compilation_config.static_forward_context.values()
    caches = tree_leaves([getattr(layer, "kv_cache", []) for layer in layers])
    return sum(int(cache.count_nonzero()) for cache in caches)


def counts_around_wipes(llm):
    manager, own = scheduler_of(llm).kv_cache_manager, set()
    blocks = set(range(manager.block_pool.num_gpu_blocks))
    manager.block_pool.get_new_blocks(20)  # With the first ids, a wrong stride would not show.

    def after_wiping(ids):
        return llm.collective_rpc(nonzero_after_wiping, args=([*ids],))[0]

    at_first = after_wiping(blocks)
    request = llm.llm_engine.add_request("0", PROMPTS[3], sampling_params(max_tokens=64))
    for _ in range(4):
        llm.llm_engine.step()
        own.update(*manager.get_block_ids(request))
    written = after_wiping([0])  # Padding goes to the null block.
    return at_first, written, after_wiping(blocks - own), after_wiping(own)


@pytest.mark.parametrize(
    ("model", "method"),
    [
        ("deepseek_v32", "mtp"),
        # V1 gives a sparse target no drafter whose attention is of another kind.
        pytest.param("deepseek_v32", "eagle3", marks=on_v2),
        ("qwen3_5", "mtp"),
        ("v4", "mtp"),
        ("windowed", "eagle3"),
        pytest.param("qwen4", "mtp", marks=on_v2),
        pytest.param("minimax_m3", "dspark", marks=on_v2),
        pytest.param("glm5_next", "mtp", marks=on_v2),
        pytest.param("v41", "dspark", marks=on_v2),
    ],
)
def test_a_wipe_zeroes_a_requests_blocks_and_no_others(model, method):
    with Engine(**model_args(model), **drafting(method, model=model)) as engine:
        at_first, written, after_the_others, after_its_own = engine.call(counts_around_wipes)
    assert written > 0
    assert (at_first, after_the_others, after_its_own) == (0, written, 0)
