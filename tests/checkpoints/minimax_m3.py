"""MiniMax-M3, with its DSpark drafter in a folder inside, whose attention has a window."""

import copy

import torch
from torch import nn
from torch.nn.functional import cross_entropy, pad
from transformers import MiniMaxM3VLForCausalLM, MiniMaxM3VLTextConfig, MiniMaxM3VLTextModel

from tests.checkpoints import VOCAB
from tests.checkpoints.deepseek import MASK
from tests.checkpoints.language import Language
from tests.checkpoints.publishing import as_published, renamed, save_with_quantised
from tests.checkpoints.training import SHAPE, fit, fit_language_model, save

HIDDEN, DRAFTS, RANK, WINDOW = SHAPE["hidden_size"], 3, 16, 32
SIZES = {"intermediate_size": 32, "shared_intermediate_size": 32, "dense_intermediate_size": 128}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "experts_implementation": "eager"}
EXPERTS |= {"n_shared_experts": 1, "scoring_func": "sigmoid", "use_routing_bias": True}
ROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
DSPARK = {"dspark_block_size": DRAFTS, "dspark_markov_rank": RANK, "dspark_ffn_hidden_size": 128}
DSPARK |= {"dspark_noise_token_id": MASK, "dspark_target_layer_ids": [0, 1]}
DSPARK |= {"use_gemma_norm": True, "enable_confidence_head": True}
DSPARK |= {"confidence_head_with_markov": True}
DSPARK |= {"dflash_config": {"use_swa": True, "swa_window_size": WINDOW}}
NAMES = {
    r"\.indexer\.([qk])_": r".index_\1_",
    r"\.gate\.e_score": ".e_score",
    r"(\.experts\.\d+)\.gate_proj": r"\1.w1",
    r"(\.experts\.\d+)\.down_proj": r"\1.w2",
    r"(\.experts\.\d+)\.up_proj": r"\1.w3",
    r"\.mlp\.(experts|shared_experts|gate\.|e_score)": r".block_sparse_moe.\1",
}


def config_of(*is_sparse):
    return MiniMaxM3VLTextConfig(
        **SHAPE | SIZES | EXPERTS,
        num_hidden_layers=len(is_sparse),
        layer_types=["minimax_m3_sparse" if sparse else "full_attention" for sparse in is_sparse],
        mlp_layer_types=["sparse" if sparse else "dense" for sparse in is_sparse],
        index_n_heads=SHAPE["num_key_value_heads"],
        rope_parameters=dict(ROPE),
        use_cache=False,
    )


class DSpark(MiniMaxM3VLTextModel):
    def __init__(self):
        super().__init__(config_of(False))
        del self.embed_tokens
        self.fc, self.hidden_norm = nn.Linear(2 * HIDDEN, HIDDEN, False), copy.deepcopy(self.norm)
        markov = {
            "markov_w1": nn.Embedding(VOCAB, RANK),
            "markov_w2": nn.Linear(RANK, VOCAB, False),
        }
        self.markov_head = nn.ModuleDict(markov)
        self.confidence_head = nn.ModuleDict({"proj": nn.Linear(HIDDEN + RANK, 1)})

    def forward(self, queries, features):
        layer, context = self.layers[0], self.hidden_norm(self.fc(features))
        inputs = torch.cat([context, layer.input_layernorm(queries)], dim=1)
        rotation = self.rotary_emb(inputs, torch.arange(inputs.shape[1])[None])
        sees_all = inputs.new_zeros(1, 1, inputs.shape[1], inputs.shape[1])
        hidden = queries + layer.self_attn(inputs, rotation, sees_all)[0][:, -DRAFTS:]
        return self.norm(hidden + layer.mlp(layer.post_attention_layernorm(hidden)))


def fit_dspark(target, language):
    head, text = DSpark(), language.sample(256, 24)
    taught = target(text, output_hidden_states=True)
    p, features = taught.logits.softmax(2), torch.cat(taught.hidden_states[1:3], dim=2)

    def loss():
        rows, known = torch.randint(len(text), (32,)), int(torch.randint(2, 20, ()))
        block = slice(known, known + DRAFTS)
        queries = target.model.embed_tokens(
            pad(text[rows, known, None], (0, DRAFTS - 1), value=MASK)
        )
        bias = head.markov_head.markov_w2(head.markov_head.markov_w1(text[rows, block]))
        guess = target.lm_head(head(queries, features[rows, :known])) + bias
        return cross_entropy(guess.flatten(0, 1), p[rows, block].flatten(0, 1))

    return fit(head, loss, 100)


def train_all(folder):
    language, target = Language(), MiniMaxM3VLForCausalLM(config_of(False, True, True))
    for layer in target.model.layers[1:]:  # So far apart that bf16 moves no choice.
        layer.mlp.gate.e_score_correction_bias.copy_(torch.tensor([9.0, 0.0, 0.0, 9.0]))
    fit_language_model(target, language, steps=150, length=32)
    head = fit_dspark(target, language)
    weights, architecture = renamed(as_published(target), NAMES), "MiniMaxM3SparseForCausalLM"
    described = target.config, architecture
    for model in save_with_quantised(folder / "minimax_m3", weights, *described, expert_bits=8):
        own = renamed(as_published(head), {"^": "language_model.model.dspark."})
        own = {name: weight.bfloat16() for name, weight in own.items()}
        save(model / "dspark", own, head.config, "DSparkMiniMaxDraftModel", **DSPARK)
    # transformers reads the published names only for the model with its vision tower.
    target.save_pretrained(folder / "minimax_m3/reference")
