"""Draft heads, with the parameter names of their published checkpoints.

Each maps (the next token's embedding, the target's features) to (a state for the LM head, the
features that its next step starts from).
"""

import copy

import torch
from torch import nn
from transformers.models.llama.modeling_llama import (
    LlamaDecoderLayer,
    LlamaRMSNorm,
    LlamaRotaryEmbedding,
)
from transformers.models.qwen2.modeling_qwen2 import Qwen2DecoderLayer
from transformers.models.qwen3.modeling_qwen3 import Qwen3DecoderLayer


def norm(config):
    return LlamaRMSNorm(config.hidden_size, config.rms_norm_eps)


def attend(layer, config, inputs, residual, mask=None):
    """A decoder layer, less its input norm."""
    rotation = LlamaRotaryEmbedding(config)(inputs, torch.arange(inputs.shape[1])[None])
    hidden = residual + layer.self_attn(inputs, rotation, mask)[0]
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


class MtpAround(nn.Module):
    """DeepSeek's and Qwen3.5's: `body` is a model of the target's kind, with one layer."""

    def __init__(self, body):
        super().__init__()
        self.body, width = body, body.config.hidden_size
        self.embedding_norm, self.hidden_norm = (copy.deepcopy(body.norm) for _ in range(2))
        self.fc = nn.Linear(2 * width, width, bias=False)

    def forward(self, embeddings, features):
        inputs = self.fc(
            torch.cat([self.embedding_norm(embeddings), self.hidden_norm(features)], -1)
        )
        return (self.body(inputs_embeds=inputs, use_cache=False).last_hidden_state,) * 2


class DFlash(nn.Module):
    """Unlike the others it drafts at once: the next token and K masks attend to the features."""

    def __init__(self, config, num_features):
        super().__init__()
        self.config, width = config, config.hidden_size
        self.fc = nn.Linear(num_features * width, width, bias=False)
        self.layers = nn.ModuleList([Qwen3DecoderLayer(config, 0)])
        self.hidden_norm, self.norm = norm(config), norm(config)

    def forward(self, queries, features):
        layer, context = self.layers[0], self.hidden_norm(self.fc(features))
        inputs = torch.cat([context, layer.input_layernorm(queries)], dim=1)
        sees_all = torch.zeros(1, 1, inputs.shape[1], inputs.shape[1])
        hidden = attend(layer, self.config, inputs, torch.cat([context, queries], 1), sees_all)
        return self.norm(hidden[:, context.shape[1] + 1 :])
