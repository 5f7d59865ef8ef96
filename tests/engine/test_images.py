"""An image gives the drafter embeddings in the place of tokens, and shifts the rotary positions."""

import numpy as np
import pytest
from PIL import Image

from ascend_spec.ops import reference
from tests.support import lookups, probes, shapes
from tests.support.engine import Engine
from tests.support.features import runs
from tests.support.host import oldest_and_newest
from tests.support.shapes import InProcess, drafting, model_args

MODEL, TEXT = "qwen3_5_images", "ab<|vision_start|><|image_pad|><|vision_end|>abc"


def with_images(text):
    pixels = np.random.default_rng(0).integers(256, size=(2, 64, 96, 3), dtype=np.uint8)
    return [{"prompt": text, "multi_modal_data": {"image": Image.fromarray(p)}} for p in pixels]


def replies(engine):
    """Two images beside a text: greedy, and then with seeds."""
    prompts = with_images(TEXT)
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


@oldest_and_newest
@pytest.mark.extended
def test_an_images_placeholders_are_never_looked_up():
    speculation = drafting("qwen3_5_mtp", 5, sampled=False)
    with Engine(**model_args(MODEL), **speculation, options={"lookup_drafts": 4}) as engine:
        placeholder = engine.call(lambda llm: llm.model_config.hf_config.image_token_id)
        engine.on_workers(probes.record_lookups)
        # The reply repeats the text before the image.
        (text,) = engine.call(
            lookups.generate, ["jbob"], [{"temperature": 0, "max_tokens": 3}]
        ).values()
        prompts = with_images(TEXT.replace("abc", "jbob").replace("ab", bytes(text).decode()))
        params = [{"temperature": 0, "max_tokens": 16}] * 2
        texts, entries = lookups.drafted_for(engine, prompts, params)
    unmasked = [
        reference.look_up(texts[entry["request"]][: entry["end"]], entry["own"], 4, lookups.WINDOW)
        for entry in entries
    ]
    assert any(placeholder in drafts for drafts in unmasked), "no lookup comes near the image"
    masked = {name: [-1 if t == placeholder else t for t in text] for name, text in texts.items()}
    lookups.assert_as_the_reference(masked, entries)
