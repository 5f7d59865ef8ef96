"""DeepSeek-V3 with MTP, its quantised and sparse forms, and heads as Kimi-K2 is served with."""

import copy
import json
import re

import torch
from torch.nn.functional import cross_entropy
from transformers import (
    DeepseekV3Config,
    DeepseekV3ForCausalLM,
    DeepseekV3Model,
    LlamaConfig,
    Qwen3Config,
)

from tests.checkpoints import heads
from tests.checkpoints.language import Language
from tests.checkpoints.training import (
    AUX_LAYERS,
    DRAFT_VOCAB,
    SHAPE,
    fit,
    fit_head,
    fit_language_model,
    poisoned,
    save,
)

LAYERS, MASK, DFLASH_DRAFTS = 4, ord("_"), 3
LATENT = {"q_lora_rank": 32, "kv_lora_rank": 32, "v_head_dim": 16}
LATENT |= {"qk_nope_head_dim": 16, "qk_rope_head_dim": 16}
EXPERTS = {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "num_experts_per_tok": 2}
EXPERTS |= {"moe_intermediate_size": 32, "topk_method": "noaux_tc", "scoring_func": "sigmoid"}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "mscale": 1.0, "mscale_all_dim": 1.0}
QUANTISED = r"\.(gate|up|down|o|q_a|q_b)_proj\.|kv_a_proj"
INDEXER = {"index_topk": 2048, "index_n_heads": 2, "index_head_dim": 128}


def config_of(layers, dense_layers):
    return DeepseekV3Config(
        **{**SHAPE, "num_key_value_heads": 4, "max_position_embeddings": 4096},
        **LATENT,
        **EXPERTS,
        num_hidden_layers=layers,
        first_k_dense_replace=dense_layers,
        num_nextn_predict_layers=1,
        rope_parameters={**YARN, "original_max_position_embeddings": 1024},
        experts_implementation="eager",
    )


def published(weights):
    """transformers fuses the experts' matrices, which a checkpoint holds one by one."""
    for name, weight in weights.items():
        prefix, fused, kind = name.rpartition(".experts.")
        if not fused:
            yield name, weight.clone()
            continue
        parts = ["gate", "up"] if kind == "gate_up_proj" else ["down"]
        for expert, matrices in enumerate(weight):
            for part, matrix in zip(parts, matrices.chunk(len(parts)), strict=True):
                yield f"{prefix}{fused}{expert}.{part}_proj.weight", matrix.clone()


def with_mtp(target, mtp):
    layer, embeddings = f"model.layers.{LAYERS}.", poisoned(target.model.embed_tokens.weight)
    extras = {
        "embed_tokens": embeddings,
        "enorm": mtp.embedding_norm.weight,
        "hnorm": mtp.hidden_norm.weight,
        "eh_proj": mtp.fc.weight,
        "shared_head.norm": mtp.body.norm.weight,
        "shared_head.head": target.lm_head.weight,
    }
    weights = target.state_dict() | mtp.body.layers[0].state_dict(prefix=layer)
    weights |= {f"{layer}{name}.weight": weight for name, weight in extras.items()}
    return dict(published(weights | {"model.embed_tokens.weight": embeddings}))


def quantised(weights, expert_bits, matrices=QUANTISED):
    """ModelSlim's layout, with a scale for each channel. Returns it with its description."""
    packed, kinds = {}, {"version": "1.0.0", "group_size": 0}
    for name, weight in weights.items():
        entries, kind = {name: weight}, "FLOAT"
        if re.search(matrices, name):
            bits = expert_bits if ".experts." in name else 8
            scale = weight.abs().amax(1, keepdim=True) / (2 ** (bits - 1) - 1)
            levels, kind = (weight / scale).round().to(torch.int8), f"W{bits}A8_DYNAMIC"
            entries = {name: levels, f"{name}_scale": scale, f"{name}_offset": 0 * scale}
            if bits == 4:  # Two outputs share a byte. The bias of a row is kept in 16 shares.
                shares = 16 if "down_proj" in name else 1
                bias = 8 * (levels * scale).unflatten(1, (shares, -1)).sum(2)
                entries[name] = levels[::2] & 15 | levels[1::2] << 4
                entries[name.replace(".weight", ".scale_bias")] = bias
        packed |= entries
        kinds |= dict.fromkeys(entries, kind)
    return packed, kinds


def indexers():
    """Untrained, so they drop keys at random, but only from a context longer than `index_topk`."""
    width, hidden = INDEXER["index_head_dim"], SHAPE["hidden_size"]
    shapes = {
        "wq_b.weight": (INDEXER["index_n_heads"] * width, LATENT["q_lora_rank"]),
        "wk.weight": (width, hidden),
        "k_norm.weight": (width,),
        "k_norm.bias": (width,),
        "weights_proj.weight": (INDEXER["index_n_heads"], hidden),
    }
    return {
        f"model.layers.{layer}.self_attn.indexer.{name}": torch.randn(shape) / 8
        for layer in range(LAYERS + 1)
        for name, shape in shapes.items()
    }


def fit_dflash(head, language, target):
    def loss():
        known = int(torch.randint(2, 24, ()))
        text = language.sample(48, known + DFLASH_DRAFTS)
        taught = target(text, output_hidden_states=True)
        features = torch.cat(taught.hidden_states[1:3], dim=-1)[:, :known]
        queries = torch.nn.functional.pad(text[:, known, None], (0, DFLASH_DRAFTS), value=MASK)
        guess = target.lm_head(head(target.model.embed_tokens(queries), features))
        return cross_entropy(
            guess.flatten(0, 1), taught.logits[:, known:].softmax(-1).flatten(0, 1)
        )

    return fit(head, loss, 120)


def train_all(folder):
    language, architecture = Language(), "DeepseekV3ForCausalLM"
    target = DeepseekV3ForCausalLM(config_of(LAYERS, dense_layers=3))
    target.model.layers[-1].mlp.gate.e_score_correction_bias.normal_(0, 0.02)
    fit_language_model(target, language, steps=160, length=32)
    mtp = fit_head(heads.MtpAround(DeepseekV3Model(config_of(1, 0))), language, target, 50)
    weights, config = with_mtp(target, mtp), target.config
    save(folder / "deepseek", weights, config, architecture)
    for bits in (8, 4):
        packed, kinds = quantised(weights, bits)
        save(folder / f"deepseek_w{bits}a8", packed, config, architecture)
        (folder / f"deepseek_w{bits}a8/quant_model_description.json").write_text(json.dumps(kinds))
    sparse = (weights | indexers(), config, "DeepseekV32ForCausalLM")
    save(folder / "deepseek_v32", *sparse, model_type="deepseek_v32", **INDEXER)

    shape = {**SHAPE, "max_position_embeddings": 4096, "num_hidden_layers": 1}
    llama = LlamaConfig(**shape)
    eagle3 = fit_head(heads.Eagle3(llama, DRAFT_VOCAB), language, target, 50).state_dict()
    settings = {
        "draft_vocab_size": len(DRAFT_VOCAB),
        "eagle_aux_hidden_state_layer_ids": AUX_LAYERS,
    }
    save(folder / "deepseek_eagle3", eagle3, llama, "LlamaForCausalLMEagle3", **settings)
    qwen = Qwen3Config(head_dim=16, **shape)
    dflash = fit_dflash(heads.DFlash(copy.deepcopy(qwen), 2), language, target).state_dict()
    settings = {"dflash_config": {"mask_token_id": MASK, "target_layer_ids": [0, 1]}}
    save(folder / "deepseek_dflash", dflash, qwen, "DFlashDraftModel", **settings)
