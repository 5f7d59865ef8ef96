"""Draft heads, with the parameter names of their published checkpoints.

Each maps (the next token's embedding, the target's features) to (a state for the LM head, the
features that its next step starts from).
"""

import torch
from torch import nn
from transformers.models.llama.modeling_llama import (
    LlamaDecoderLayer,
    LlamaRMSNorm,
    LlamaRotaryEmbedding,
)
from transformers.models.qwen2.modeling_qwen2 import Qwen2DecoderLayer


def norm(config):
    return LlamaRMSNorm(config.hidden_size, config.rms_norm_eps)


def attend(layer, config, inputs, residual):
    """A decoder layer, less its input norm."""
    rotation = LlamaRotaryEmbedding(config)(inputs, torch.arange(inputs.shape[1])[None])
    hidden = residual + layer.self_attn(inputs, rotation, None)[0]
    return hidden + layer.mlp(layer.post_attention_layernorm(hidden))


class Eagle(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config = config
        self.fc = nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)
        self.layers = nn.ModuleList([LlamaDecoderLayer(config, 0)])
        del self.layers[0].input_layernorm

    def forward(self, embeddings, features):
        hidden = self.fc(torch.cat([embeddings, features], dim=-1))
        hidden = attend(self.layers[0], self.config, hidden, hidden)
        return hidden, hidden


class Eagle3(nn.Module):
    def __init__(self, config, target_ids):
        super().__init__()
        self.config, width = config, config.hidden_size
        self.fc = nn.Linear(3 * width, width, bias=False)
        self.midlayer = LlamaDecoderLayer(config, 0)
        self.midlayer.hidden_norm = norm(config)
        attention = self.midlayer.self_attn
        for name in ("q_proj", "k_proj", "v_proj"):
            outputs = getattr(attention, name).out_features
            setattr(attention, name, nn.Linear(2 * width, outputs, bias=False))
        self.norm = norm(config)
        self.lm_head = nn.Linear(width, len(target_ids), bias=False)
        self.register_buffer("d2t", target_ids - torch.arange(len(target_ids)))

    def forward(self, embeddings, features):
        layer = self.midlayer
        inputs = torch.cat([layer.input_layernorm(embeddings), layer.hidden_norm(features)], dim=-1)
        hidden = attend(layer, self.config, inputs, features)
        return self.norm(hidden), hidden


class Mtp(Qwen2DecoderLayer):
    """MiMo's, the one dense MTP layer that the host has."""

    def __init__(self, config):
        super().__init__(config, 0)
        self.config = config
        self.token_layernorm, self.hidden_layernorm = norm(config), norm(config)
        self.input_proj = nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)
        self.final_layernorm = norm(config)

    def forward(self, embeddings, features):
        embeddings = embeddings.index_fill(1, torch.tensor(0), 0)
        both = [self.hidden_layernorm(features), self.token_layernorm(embeddings)]
        hidden = self.input_proj(torch.cat(both, dim=-1))
        hidden = attend(self, self.config, self.input_layernorm(hidden), hidden)
        return (self.final_layernorm(hidden),) * 2
