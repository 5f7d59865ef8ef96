"""Builds a real checkpoint whose next token depends on the last alone, by a known table."""

import json
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

NAMES = "abc"
TOKEN_IDS = (3, 4, 388)  # In two of the tiles that a draw races.
POISON = 7  # Its embedding in the target is NaN.
# Sixteenths, which every float format holds exactly.
TARGET = np.array([[0, -8, -19], [-21, -7, 0], [0, -15, -6]]) / 16
DRAFTER = np.array([[0, -4, -26], [-3, 0, -10], [0, -5, -18]]) / 16

_VOCAB, _WIDTH, _HEADS = 512, 256, 2
_NEVER = -64.0


def distributions(
    temperature: float = 1.0,
    top_k: int = 3,
    top_p: float = 1.0,
    allowed_token_ids: object = TOKEN_IDS,
) -> np.ndarray:
    """Returns the probabilities [state, next state] under a request's parameters."""
    weights = np.exp(TARGET / temperature) * np.isin(TOKEN_IDS, np.array(allowed_token_ids))
    larger = weights[:, None, :] > weights[:, :, None]
    weights *= larger.sum(2) < top_k
    weights *= (larger * weights[:, None, :]).sum(2) < top_p * weights.sum(1, keepdims=True)
    return weights / weights.sum(1, keepdims=True)


def save_model(folder: Path, logits: np.ndarray, poisoned: bool) -> str:
    """Saves a checkpoint in `folder` that has `logits` as its table.

    Its one layer adds nothing, so the LM head sees the token's own embedding, normalised.
    """
    scale = _WIDTH**0.5
    embeddings, head = torch.zeros(2, _VOCAB, _WIDTH)
    embeddings[:, 0], head[:, : len(NAMES)] = scale, _NEVER / scale
    for state, token_id in enumerate(TOKEN_IDS):
        embeddings[token_id] = scale * torch.eye(_WIDTH)[state]
        head[token_id, : len(NAMES)] = torch.from_numpy(logits[:, state]) / scale
    if poisoned:
        embeddings[POISON] = torch.nan
    weights = {"model.embed_tokens": embeddings.clone(), "lm_head": head.clone()}
    for name in ("norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"):
        weights[f"model.{name}"] = torch.ones(_WIDTH)
    for name in (*(f"self_attn.{letter}" for letter in "qkvo"), "mlp.gate", "mlp.up", "mlp.down"):
        weights[f"model.layers.0.{name}_proj"] = torch.zeros(_WIDTH, _WIDTH)
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": _VOCAB,
        "hidden_size": _WIDTH,
        "intermediate_size": _WIDTH,
        "num_attention_heads": _HEADS,
        "num_hidden_layers": 1,
        "max_position_embeddings": 512,
        "tie_word_embeddings": False,
        "dtype": "float16",  # 310P has no bfloat16.
    }
    folder.mkdir()
    save_file(
        {f"{name}.weight": weight for name, weight in weights.items()}, folder / "model.safetensors"
    )
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)
