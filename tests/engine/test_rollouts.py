"""What reinforcement learning relies on: sleeping between rollouts."""

import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import shapes
from tests.support.engine import Engine, EngineError, speculating, with_graphs
from tests.support.features import runs
from tests.support.host import extended_on_v2
from tests.support.rollouts import SLEEPY, accepted_in_a_rollout, sleep_and_reload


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
    with Engine(**args, options={"lookup_drafts": 0}) as engine:  # No rescue of the weak drafter.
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
