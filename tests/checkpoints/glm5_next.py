"""GLM-5-Next with MTP: three delta layers to one of latent attention over the best pools."""

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from transformers import Glm5NextConfig, Glm5NextForConditionalGeneration, Glm5NextTextConfig
from transformers.models.glm5_next import modeling_glm5_next as modeling

from tests.checkpoints import VOCAB
from tests.checkpoints.language import Language
from tests.checkpoints.publishing import as_published, renamed, save_with_quantised
from tests.checkpoints.training import SHAPE, fit, fit_language_model

HIDDEN, LAYERS = SHAPE["hidden_size"], 4
LATENT = {"q_lora_rank": 32, "kv_lora_rank": 512, "v_head_dim": 16, "qk_nope_head_dim": 16}
EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
EXPERTS |= {"experts_implementation": "eager", "topk_method": "noaux_tc", "scoring_func": "sigmoid"}
DELTA = {"linear_num_heads": 2, "linear_head_dim": 128}
VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
VISION |= {"out_hidden_size": HIDDEN, "projection_intermediate_size": 32}


def config_of(layers, **settings):
    return Glm5NextTextConfig(
        **SHAPE | {"num_key_value_heads": 4} | LATENT | EXPERTS | DELTA | settings,
        num_hidden_layers=layers,
        num_nextn_predict_layers=1,
        mhc=True,
        mla_use_nope=True,
        indexer_rope_interleave=True,
        index_n_heads=2,
        index_kpool=4,
        hc_sinkhorn_iters=3,
        pad_token_id=None,
        use_cache=False,
    )


def with_fixed_experts(layer):
    """Their biases lie so far apart that bf16 moves no choice."""
    layer.mlp.gate.e_score_correction_bias.copy_(torch.tensor([9.0, 0.0, 0.0, 9.0]))


class Mtp(modeling.Glm5NextTextModel):
    """Its layer has a plain residual, where the target's have streams."""

    def __init__(self):
        kinds = {"layer_types": ["indexed_attention"], "mlp_layer_types": ["sparse"]}
        super().__init__(config_of(1, **kinds))
        layer = self.layers[0]
        del self.embed_tokens, self.norm, layer.attn_hc, layer.ffn_hc
        layer.enorm, layer.hnorm = nn.RMSNorm(HIDDEN, 1e-5), nn.RMSNorm(HIDDEN, 1e-5)
        layer.eh_proj = nn.Linear(2 * HIDDEN, HIDDEN, False)
        layer.shared_head = nn.ModuleDict({"norm": nn.RMSNorm(HIDDEN, 1e-5)})
        with_fixed_experts(layer)

    def forward(self, embeddings, hidden):
        layer, known = self.layers[0], torch.ones(hidden.shape[:2], dtype=torch.bool)
        hidden = layer.eh_proj(torch.cat([layer.enorm(embeddings), layer.hnorm(hidden)], dim=2))
        hidden = hidden + layer.self_attn(layer.input_layernorm(hidden), attention_mask=known)[0]
        return layer.shared_head.norm(hidden + layer.mlp(layer.post_attention_layernorm(hidden)))


def fit_mtp(target, language):
    head, text, body = Mtp(), language.sample(128, 24), target.model.language_model
    features = body(text).last_hidden_state
    p = target.lm_head(features).softmax(2)

    def loss():
        rows, total = torch.randint(len(text), (32,)), 0
        state = features[rows]
        for step in (1, 2):  # The second learns from the head's own states, as later drafts do.
            state = head(body.embed_tokens(text[rows, step:]), state[:, :-1])
            total += cross_entropy(
                target.lm_head(state).flatten(0, 1), p[rows, step:].flatten(0, 1)
            )
        return total

    return fit(head, loss, 100)


def train_all(folder):
    language = Language()
    # The same function. Its form in chunks takes twenty times as long to train on a CPU.
    modeling.chunk_kimi_delta_attention = modeling.recurrent_kimi_delta_attention
    config = Glm5NextConfig(text_config=config_of(LAYERS).to_dict(), vision_config=VISION)
    config.vocab_size = VOCAB
    target = Glm5NextForConditionalGeneration(config)
    with_fixed_experts(target.model.language_model.layers[-1])
    fit_language_model(target, language, steps=70, length=16)
    # The delta layers learn the language. Attention must matter too, or no test would see it.
    target.model.language_model.layers[-1].self_attn.o_proj.weight.mul_(16)
    prefix = f"model.language_model.layers.{LAYERS}."
    mtp = renamed(as_published(fit_mtp(target, language)), {r"^layers\.0\.": prefix})
    described = config, "Glm5NextForConditionalGeneration"
    save_with_quantised(folder / "glm5_next", as_published(target) | mtp, *described, expert_bits=8)
