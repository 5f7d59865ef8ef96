"""Qwen3.5 with MTP: three gated delta layers to one of attention, and an untrained vision tower.

With fewer delta layers the MTP layer would get a cache group of its own, whose block table the
host's full graphs then give to the target's attention.
"""

import json

from transformers import (
    Qwen3_5Config,
    Qwen3_5ForCausalLM,
    Qwen3_5ForConditionalGeneration,
    Qwen3_5TextConfig,
    Qwen3_5TextModel,
)

from tests.checkpoints import heads
from tests.checkpoints.language import Language
from tests.checkpoints.training import SHAPE, fit_head, fit_language_model, poisoned, save

DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
DELTA |= {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
ROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25}
ROPE |= {"mrope_section": [2, 1, 1], "mrope_interleaved": True}
VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
IMAGE_TOKENS = {"vision_start": 1, "vision_end": 2, "image_pad": 3, "video_pad": 4}
PIXELS = {"size": {"shortest_edge": 32 * 32, "longest_edge": 128 * 128}, "patch_size": 16}
PIXELS |= {"temporal_patch_size": 2, "merge_size": 2, "processor_class": "Qwen3VLProcessor"}


def take_images(folder):
    """Gives control codes the names of the image's tokens, and adds the processor's files."""
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocab, (end,) = tokenizer["model"]["vocab"], tokenizer["added_tokens"]
    for name, code in IMAGE_TOKENS.items():
        vocab[f"<|{name}|>"] = vocab.pop(chr(code))
        tokenizer["added_tokens"].append(end | {"id": code, "content": f"<|{name}|>"})
    for name, content in {
        "tokenizer": tokenizer,
        "preprocessor_config": PIXELS | {"image_processor_type": "Qwen2VLImageProcessor"},
        "video_preprocessor_config": PIXELS | {"video_processor_type": "Qwen3VLVideoProcessor"},
    }.items():
        (folder / f"{name}.json").write_text(json.dumps(content))


def config_of(*layers):
    return Qwen3_5TextConfig(
        **SHAPE,
        **DELTA,
        head_dim=32,
        num_hidden_layers=len(layers),
        layer_types=[f"{kind}_attention" for kind in layers],
        mtp_num_hidden_layers=1,
        rope_parameters=dict(ROPE),
        use_cache=False,
    )


def train_all(folder):
    language, target = Language(), Qwen3_5ForCausalLM(config_of(*["linear"] * 3, "full"))
    for layer in target.model.layers[:3]:  # A slow decay, so that a wrong state shows for long.
        layer.linear_attn.A_log.requires_grad_(False).fill_(-2)
    fit_language_model(target, language, steps=60)
    mtp = fit_head(heads.MtpAround(Qwen3_5TextModel(config_of("full"))), language, target, 40)

    vision = {**VISION, "out_hidden_size": SHAPE["hidden_size"]}
    config = Qwen3_5Config(text_config=target.config.to_dict(), vision_config=vision)
    weights = Qwen3_5ForConditionalGeneration(config).state_dict()
    weights |= target.model.state_dict(prefix="model.language_model.")
    weights |= mtp.body.layers.state_dict(prefix="mtp.layers.")
    others = {
        "model.language_model.embed_tokens": poisoned(target.model.embed_tokens.weight),
        "lm_head": target.lm_head.weight,
        "mtp.fc": mtp.fc.weight,
        "mtp.norm": mtp.body.norm.weight,
        "mtp.pre_fc_norm_embedding": mtp.embedding_norm.weight,
        "mtp.pre_fc_norm_hidden": mtp.hidden_norm.weight,
    }
    weights |= {f"{name}.weight": weight for name, weight in others.items()}
    save(folder / "qwen3_5", weights, config, "Qwen3_5ForConditionalGeneration")
    ids = {f"{name.removesuffix('_pad')}_token_id": code for name, code in IMAGE_TOKENS.items()}
    save(folder / "qwen3_5_images", weights, config, "Qwen3_5ForConditionalGeneration", **ids)
    take_images(folder / "qwen3_5_images")
