"""Speculation with LoRA adapters on the target."""

import pytest

from tests.support.engine import Engine, sampling_params, speculating
from tests.support.features import runs
from tests.support.host import on_v1
from tests.support.lora import RANK, save_adapter


@on_v1
@pytest.mark.extended
@runs("LoRA")
def test_a_request_with_an_adapter_gets_the_merged_models_text(tmp_path, oracle):
    adapter, merged = save_adapter(tmp_path, 0)

    def with_and_without(llm):
        from vllm.lora.request import LoRARequest

        adapters = [LoRARequest("adapter", 1, adapter), None]
        results = llm.generate(["abc"] * 2, sampling_params(temperature=0), lora_request=adapters)
        return [list(result.outputs[0].token_ids) for result in results]

    with Engine(model=merged) as engine:
        (expected,) = engine.tokens(["abc"], temperature=0)
    assert expected != oracle.greedy("abc")
    speculation = speculating("eagle3", draft_sample_method="probabilistic")
    with Engine(**speculation, enable_lora=True, max_lora_rank=RANK) as engine:
        assert engine.call(with_and_without) == [expected, oracle.greedy("abc")]
        assert engine.acceptance()[0] > 0.2
