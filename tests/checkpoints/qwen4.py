"""Qwen4 with MTP: gated delta layers, one with n-gram embeddings, and one of indexed attention."""

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from transformers import Qwen4ExpConfig, Qwen4ExpForCausalLM, Qwen4ExpTextConfig, Qwen4ExpTextModel
from transformers.models.qwen4_exp.modeling_qwen4_exp import Qwen4ExpTextRMSNorm

from tests.checkpoints.language import Language
from tests.checkpoints.publishing import as_published, renamed, save_with_quantised
from tests.checkpoints.qwen3_5 import DELTA, VISION
from tests.checkpoints.training import SHAPE, fit, fit_language_model

HIDDEN, STREAMS = SHAPE["hidden_size"], 4
ROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
ROPE |= {"mrope_section": [11, 11, 10], "mrope_interleaved": True}
INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 128}
INDEXER |= {"indexer_budget": 2048, "indexer_compress_ratio": 4}
# Every token takes both experts: in bf16 a close choice would move with the batch.
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "experts_implementation": "eager"}
EXPERTS |= {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
NGRAMS = {"ple_layer_ids": [2], "heads_per_ngram": 2, "ngram_vocab_size_base": 251}


def config_of(*layers, **settings):
    return Qwen4ExpTextConfig(
        **SHAPE | DELTA | INDEXER | EXPERTS | settings,
        head_dim=128,
        hc_count=STREAMS,
        hc_lowrank=16,
        output_gate_type="sigmoid",
        split_ngram_parts=2,
        num_hidden_layers=len(layers),
        layer_types=[f"{kind}_attention" for kind in layers],
        mtp_num_hidden_layers=1,
        rope_parameters=dict(ROPE),
        use_cache=False,
    )


def without_the_index(model):
    """It drops nothing from so short a text, and would take most of the time."""
    model.layers[-1].self_attn.indexer.forward = lambda x, rotation, mask, cache: mask
    return model


def streams_of(model):
    """Returns a list whose last item is the latest input of the model's last mixer."""
    seen = []
    mixer = model.hyper_connection_mixer
    mixer.register_forward_pre_hook(lambda _, inputs: seen.__setitem__(slice(None), inputs))
    return seen


class Mtp(Qwen4ExpTextModel):
    def __init__(self):
        super().__init__(config_of("indexed"))
        del self.embed_tokens
        self.fc_embedding, self.fc_hidden = (nn.Linear(HIDDEN, HIDDEN, False) for _ in range(2))
        self.pre_fc_norm_embedding = Qwen4ExpTextRMSNorm(HIDDEN)
        self.pre_fc_norm_hidden = Qwen4ExpTextRMSNorm(STREAMS * HIDDEN)

    def forward(self, embeddings, streams):
        streams = self.fc_hidden(self.pre_fc_norm_hidden(streams).unflatten(2, (STREAMS, -1)))
        streams = streams + self.fc_embedding(self.pre_fc_norm_embedding(embeddings))[:, :, None]
        length = streams.shape[1]
        rotation = self.rotary_emb(streams, torch.arange(length).expand(3, 1, -1))
        causal = torch.ones(1, 1, length, length, dtype=torch.bool).tril()
        streams = self.layers[0](streams.flatten(2), rotation, causal)
        return self.hyper_connection_mixer(streams), streams


def fit_mtp(target, language):
    head, seen = without_the_index(Mtp()), streams_of(target.model)
    text = language.sample(128, 24)
    p = target(text).logits.softmax(2)

    def loss():
        rows, total = torch.randint(len(text), (24,)), 0
        streams = seen[0][rows]
        for step in (1, 2):  # The second learns from the head's own states, as later drafts do.
            state, streams = head(target.model.embed_tokens(text[rows, step:]), streams[:, :-1])
            total += cross_entropy(
                target.lm_head(state).flatten(0, 1), p[rows, step:].flatten(0, 1)
            )
        return total

    return fit(head, loss, 60)


def train_all(folder):
    language = Language()
    target = Qwen4ExpForCausalLM(config_of(*["linear"] * 3, "indexed", **NGRAMS))
    for layer in target.model.layers[:3]:  # A slow decay, so that a wrong state shows for long.
        layer.linear_attn.A_log.requires_grad_(False).fill_(-2)
    without_the_index(target.model)
    fit_language_model(target, language, steps=80, length=32)
    weights = renamed(as_published(target), {r"^model\.(?!language)": "model.language_model."})
    weights |= renamed(as_published(fit_mtp(target, language)), {"^": "mtp."})
    vision = {**VISION, "out_hidden_size": HIDDEN}  # It has no weights: only text is served.
    config = Qwen4ExpConfig(text_config=target.config.to_dict(), vision_config=vision)
    described = config, "Qwen4ExpForConditionalGeneration"
    save_with_quantised(folder / "qwen4", weights, *described, expert_bits=4)
    target.save_pretrained(folder / "qwen4/reference")
