"""Speculation with LoRA adapters on the target."""

import pytest

from tests.support.engine import Engine, sampling_params, speculating, with_graphs
from tests.support.features import runs
from tests.support.lora import RANK, save_adapter

pytestmark = pytest.mark.extended

GRAPHS = with_graphs("FULL_DECODE_ONLY", [4, 16])


@pytest.fixture(scope="module")
def adapters(tmp_path_factory, oracle):
    """The path and the merged model's text of no adapter, and of two."""
    found = [(None, oracle.greedy("abc"))]
    for seed in (0, 1):
        adapter, merged = save_adapter(tmp_path_factory.mktemp("lora"), seed)
        with Engine(model=merged) as engine:
            found.append((adapter, *engine.tokens(["abc"], temperature=0)))
    assert len({tuple(text) for _, text in found}) == len(found)
    return found


def generate(llm, paths, order):
    from vllm.lora.request import LoRARequest

    requests = [paths[index] and LoRARequest(str(index), index, paths[index]) for index in order]
    params = sampling_params(temperature=0)
    results = llm.generate(["abc"] * len(order), params, lora_request=requests, use_tqdm=False)
    return [list(result.outputs[0].token_ids) for result in results]


@pytest.mark.parametrize(
    "args",
    [
        pytest.param({"max_loras": 1}, id="one slot"),  # 0.35 has a path of its own for it.
        pytest.param({"max_loras": 2}, id="two slots"),
        pytest.param({"max_loras": 2, **GRAPHS}, id="graphs"),
    ],
)
@runs("LoRA")
def test_each_request_gets_the_text_of_the_model_merged_with_its_adapter(args, adapters):
    paths, texts = zip(*adapters, strict=True)
    speculation = speculating("eagle3", draft_sample_method="probabilistic")
    with Engine(**speculation, **args, enable_lora=True, max_lora_rank=RANK) as engine:
        assert engine.call(generate, paths, [1, 0]) == [texts[1], texts[0]]
        assert engine.acceptance()[0] > 0.2
        # These find what earlier batches left in the host's buffers.
        for order in ([1, 0, 2], [0], [2], [2, 0, 1, 2]):
            assert engine.call(generate, paths, order) == [texts[index] for index in order]
