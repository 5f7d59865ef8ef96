from types import SimpleNamespace

import pytest
import torch

from ascend_spec.emulator.strictness import as_on_the_device
from tests.support.engine import Engine
from tests.support.host import on_v1


def move_a_state(_):
    from ascend_spec.hosts.v1 import recurrent_states

    pages = torch.arange(8 * 20.0).view(8, 20)
    before = pages.clone()
    states = pages[:, :10].unflatten(1, (5, 2)), pages[:, 10:18].unflatten(1, (2, 2, 2))
    runner = SimpleNamespace(
        compilation_config=SimpleNamespace(
            static_forward_context={"layer": SimpleNamespace(kv_cache=states)}
        ),
        requests={"a": SimpleNamespace(block_ids=[[7, 3, 0, 5]])},
        mamba_state_idx={"a": 1},
        num_spec_tokens=2,
        device=pages.device,
    )
    group = SimpleNamespace(kv_cache_group_id=0, layer_names=["layer"])
    recurrent_states.delta_groups = lambda runner: [group]
    with as_on_the_device():
        recurrent_states.move_to_first_block(runner, {"a": 2})
    before[3, :6], before[3, 10:18] = before[3, 4:10].clone(), before[5, 10:18]
    return pages.tolist(), before.tolist()


@on_v1
@pytest.mark.extended
def test_a_state_in_a_shared_page_moves_without_a_copy_of_its_cache():
    with Engine(start=False) as host:
        found, expected = host.call(move_a_state)
    assert found == expected
