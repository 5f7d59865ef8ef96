"""An image gives the drafter embeddings in the place of tokens, and shifts the rotary positions."""

import numpy as np
import pytest
from PIL import Image

from tests.support import shapes
from tests.support.engine import Engine
from tests.support.features import runs
from tests.support.host import oldest_and_newest
from tests.support.shapes import InProcess, drafting, model_args

MODEL, TEXT = "qwen3_5_images", "ab<|vision_start|><|image_pad|><|vision_end|>abc"


def replies(engine):
    """Two images beside a text: greedy, and then with seeds."""
    pixels = np.random.default_rng(0).integers(256, size=(2, 64, 96, 3), dtype=np.uint8)
    prompts = [{"prompt": TEXT, "multi_modal_data": {"image": Image.fromarray(p)}} for p in pixels]
    params = [{"temperature": 0}] * 3 + [{**shapes.SAMPLING, "seed": seed} for seed in range(3)]
    return InProcess(engine).complete([*prompts, "abc"] * 2, params, max_tokens=12)


@oldest_and_newest
@pytest.mark.extended
@runs("images")
def test_replies_to_images_equal_those_without_speculation():
    with Engine(**model_args(MODEL), options={"verification": "coupled"}) as engine:
        expected = replies(engine)
    assert expected[0].logprobs != expected[1].logprobs, "the images do not reach the model"
    with Engine(**model_args(MODEL), **drafting("qwen3_5_mtp", sampled=False)) as engine:
        shapes.assert_same(replies(engine), expected, MODEL)
        assert engine.acceptance()[0] > 0.3
