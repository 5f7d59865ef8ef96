"""What reinforcement learning relies on: LoRA adapters, and sleeping between rollouts."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.checkpoints import checkpoint
from tests.support import shapes
from tests.support.engine import Engine, EngineError, sampling_params, speculating, with_graphs
from tests.support.features import runs
from tests.support.host import extended_on_v2, on_v1
from tests.support.rollouts import SLEEPY, accepted_in_a_rollout, sleep_and_reload

LAYER, RANK = "model.layers.1.self_attn.o_proj", 8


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


@on_v1
@pytest.mark.extended
@runs("LoRA")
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


def with_noise(folder, tmp_path):
    """A copy of a checkpoint whose drafter has noise for its input projection."""
    copy = Path(shutil.copytree(folder, tmp_path / "noisy"))
    weights, generator = load_file(copy / "model.safetensors"), torch.Generator().manual_seed(0)
    (name,) = (name for name in weights if re.search(r"\b(fc|eh_proj|input_proj)\.weight", name))
    weights[name] = torch.randn(weights[name].shape, generator=generator)
    save_file(weights, copy / "model.safetensors", {"format": "pt"})
    return str(copy)


@pytest.mark.parametrize(
    ("method", "drafts"),
    [
        pytest.param("eagle3", {"draft_sample_method": "probabilistic"}, marks=extended_on_v2),
        pytest.param("mtp", {}, marks=pytest.mark.extended),
    ],
)
@runs("sleep mode")
def test_the_drafter_outlives_sleep_and_takes_new_weights(method, drafts, tmp_path):
    args = speculating(method, **drafts) | with_graphs("FULL_DECODE_ONLY", [8]) | SLEEPY
    drafter = args["speculative_config"].get("model", args["model"])
    with Engine(**args) as engine:
        replies, accepted = before = accepted_in_a_rollout(engine)
        assert accepted > 12
        for level in (1, 2, 2):
            engine.call(sleep_and_reload, level)
            assert accepted_in_a_rollout(engine) == before
        engine.call(sleep_and_reload, 2, with_noise(drafter, tmp_path))
        weak = accepted_in_a_rollout(engine)
        assert weak[0][0] == replies[0]
        assert weak[1] < accepted / 2
        engine.call(sleep_and_reload, 2)
        assert accepted_in_a_rollout(engine) == weak
        engine.call(sleep_and_reload, 2, drafter)
        assert accepted_in_a_rollout(engine) == before


@pytest.mark.extended
@pytest.mark.parametrize("model", ["deepseek", "qwen3_5"])
def test_the_families_drafters_outlive_deep_sleep(model):
    with Engine(**shapes.model_args(model), **shapes.drafting("mtp"), **SLEEPY) as engine:
        before = accepted_in_a_rollout(engine)
        engine.call(sleep_and_reload, 2)
        assert accepted_in_a_rollout(engine) == before


@pytest.mark.extended
def test_the_stock_host_loses_the_drafter_in_deep_sleep():
    with Engine(**speculating("eagle3"), **SLEEPY, env={"ASCEND_SPEC": "0"}) as engine:
        _, accepted = accepted_in_a_rollout(engine)
        engine.call(sleep_and_reload, 2)
        try:
            assert accepted_in_a_rollout(engine)[1] < accepted / 4
        except EngineError as error:  # The drafter's map of the vocabulary is lost too.
            assert re.search("out of (range|bounds)", str(error))  # noqa: PT017
