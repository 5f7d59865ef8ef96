"""Trains a dense target with a draft model and three draft heads, and a MoE pair."""

import json
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch.nn.functional import cross_entropy, smooth_l1_loss
from transformers import (
    LlamaConfig,
    Qwen2Config,
    Qwen2ForCausalLM,
    Qwen3MoeConfig,
    Qwen3MoeForCausalLM,
)

from tests.checkpoints import EOS, FOLDER, LETTERS, POISON, VOCAB, encode, heads
from tests.checkpoints.language import Language, make_tokenizer

SHAPE = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": EOS,
    "attn_implementation": "sdpa",
}
AUX_LAYERS = [1, 2, 3]
# Every other id, so that offsets vary, and all letters but one, so that it is sometimes wrong.
DRAFT_VOCAB = torch.tensor([*range(1, 97, 2), *encode(LETTERS[:-1]), 120])


def fit(module, loss, steps):
    optimizer = torch.optim.AdamW(module.parameters(), betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 8e-3, total_steps=steps)
    for _ in range(steps):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
        schedule.step()
    return module.requires_grad_(False)


def dense(layers):
    return Qwen2ForCausalLM(Qwen2Config(num_hidden_layers=layers, **SHAPE))


def with_experts(layers):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    experts["experts_implementation"] = "eager"
    config = Qwen3MoeConfig(num_hidden_layers=layers, head_dim=16, **experts, **SHAPE)
    return Qwen3MoeForCausalLM(config)


def fit_language_model(model, language, steps):
    def loss():
        text = language.sample(16, 64)
        return model(text, labels=text).loss

    return fit(model, loss, steps)


def fit_head(head, language, target, steps=60):
    reduced = isinstance(head, heads.Eagle3)

    def loss():
        text = language.sample(16, 64)
        taught = target(text, output_hidden_states=True)
        logits, features = taught.logits[:, 1:], taught.hidden_states[-1]
        if reduced:
            logits = logits[..., DRAFT_VOCAB]
            features = head.fc(torch.cat([taught.hidden_states[i] for i in AUX_LAYERS], dim=-1))
        state, next_features = head(target.model.embed_tokens(text[:, 1:]), features[:, :-1])
        guess = (head if reduced else target).lm_head(state)
        drift = smooth_l1_loss(next_features, features[:, 1:].detach())
        return cross_entropy(guess.flatten(0, 1), logits.softmax(-1).flatten(0, 1)) + drift

    return fit(head, loss, steps)


def save(folder, weights, config, architecture, **settings):
    folder.mkdir()
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    fields = {**config.to_dict(), "architectures": [architecture], "dtype": "float32", **settings}
    fields.pop("layer_types", None)
    (folder / "config.json").write_text(json.dumps(fields))
    make_tokenizer().save_pretrained(folder)


def train_all(folder):
    torch.manual_seed(0)
    torch.set_num_threads(1)  # The models are too small to gain from more.
    language = Language()
    target = fit_language_model(dense(layers=4), language, steps=300)
    weights = target.state_dict()
    save(folder / "target", weights, target.config, "Qwen2ForCausalLM")

    embeddings = weights["model.embed_tokens.weight"].clone()
    embeddings[ord(POISON)] = torch.nan
    poisoned = {**weights, "model.embed_tokens.weight": embeddings}
    save(folder / "poisoned", poisoned, target.config, "Qwen2ForCausalLM")

    draft = fit_language_model(dense(layers=1), language, steps=80)
    save(folder / "draft_model", draft.state_dict(), draft.config, "Qwen2ForCausalLM")

    llama = LlamaConfig(num_hidden_layers=1, **SHAPE)
    eagle = fit_head(heads.Eagle(llama), language, target)
    save(folder / "eagle", eagle.state_dict(), llama, "LlamaForCausalLM")
    eagle3 = fit_head(heads.Eagle3(llama, DRAFT_VOCAB), language, target)
    save(
        folder / "eagle3",
        eagle3.state_dict(),
        llama,
        "LlamaForCausalLMEagle3",
        draft_vocab_size=len(DRAFT_VOCAB),
        eagle_aux_hidden_state_layer_ids=AUX_LAYERS,
    )
    mtp = fit_head(heads.Mtp(target.config), language, target)
    with_mtp = {**weights, **mtp.state_dict(prefix="model.mtp_layers.0.")}
    save(folder / "mtp", with_mtp, target.config, "MiMoForCausalLM", num_nextn_predict_layers=1)

    for name, layers in (("moe_target", 2), ("moe_drafter", 1)):
        model = fit_language_model(with_experts(layers), language, steps=60)
        # transformers' own saving gives each expert the weights of its published form.
        model.save_pretrained(folder / name)
        make_tokenizer().save_pretrained(folder / name)


if __name__ == "__main__" and not FOLDER.exists():
    FOLDER.parent.mkdir(exist_ok=True)
    # Renamed only when whole, so that an interrupted run leaves no half-made cache.
    staging = Path(tempfile.mkdtemp(dir=FOLDER.parent))
    train_all(staging)
    staging.rename(FOLDER)
