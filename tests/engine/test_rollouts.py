"""What reinforcement learning relies on: LoRA adapters, and sleeping between rollouts."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.checkpoints import checkpoint
from tests.support.engine import Engine, sampling_params, speculating
from tests.support.host import on_v1

pytestmark = [on_v1, pytest.mark.extended]

LAYER, RANK = "model.layers.1.self_attn.o_proj", 8
SEEDS = [{"seed": 1}, {"seed": 2, "top_p": 0.9}]


def save_adapter_and_merged(folder):
    down, up = torch.randn(2, RANK, 64, generator=torch.Generator().manual_seed(0))
    (adapter := folder / "adapter").mkdir()
    matrices = {"A": down, "B": up.T.contiguous()}
    names = {f"base_model.model.{LAYER}.lora_{name}.weight": m for name, m in matrices.items()}
    save_file(names, adapter / "adapter_model.safetensors")
    config = {"r": RANK, "lora_alpha": RANK, "target_modules": ["o_proj"]}
    (adapter / "adapter_config.json").write_text(json.dumps(config))

    merged = Path(shutil.copytree(checkpoint("target"), folder / "merged"))
    weights = load_file(merged / "model.safetensors")
    weights[f"{LAYER}.weight"] = weights[f"{LAYER}.weight"] + up.T @ down
    save_file(weights, merged / "model.safetensors", {"format": "pt"})
    return str(adapter), str(merged)


def test_a_request_with_an_adapter_gets_the_merged_models_text(tmp_path, oracle):
    adapter, merged = save_adapter_and_merged(tmp_path)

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


def test_seeded_text_survives_sleep():
    def nap(llm):
        def checksum(worker):
            return float(worker.model_runner.get_model().lm_head.weight.sum())

        awake = llm.collective_rpc(checksum)
        llm.sleep(level=1)
        asleep = llm.collective_rpc(checksum)
        llm.wake_up()
        return awake != asleep

    speculation = speculating("eagle3", 1, draft_sample_method="probabilistic")
    args = {"enable_sleep_mode": True, "additional_config": {"weight_nz_mode": 0}}
    with Engine(**speculation, **args) as engine:
        before, acceptance = engine.tokens(["abc", "dd"], SEEDS), engine.acceptance()
        assert engine.call(nap), "the weights never left the device"
        assert engine.tokens(["abc", "dd"], SEEDS) == before
        assert engine.acceptance() == acceptance
