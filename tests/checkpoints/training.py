"""What the families of checkpoints share: their size, training and saving."""

import json

import torch
from safetensors.torch import save_file
from torch.nn.functional import cross_entropy, smooth_l1_loss

from tests.checkpoints import EOS, LETTERS, POISON, VOCAB, encode, heads
from tests.checkpoints.language import make_tokenizer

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


def fit_language_model(model, language, steps, length=64):
    def loss():
        text = language.sample(16, length)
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
        state, next_features = head(target.get_input_embeddings()(text[:, 1:]), features[:, :-1])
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


def poisoned(embeddings):
    return embeddings.index_fill(0, torch.tensor(ord(POISON)), torch.nan)
