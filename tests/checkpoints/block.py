"""Trains heads that draft a whole block in one pass, for the dense target and for DeepSeek."""

import copy

import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, pad
from transformers import AutoModelForCausalLM, Qwen3Config

from tests.checkpoints import VOCAB, checkpoint, heads
from tests.checkpoints.deepseek import MASK, fit_dflash
from tests.checkpoints.language import Language
from tests.checkpoints.training import DRAFT_VOCAB, SHAPE, fit, save

DRAFTS, RANK = 3, 16
LAYOUT = {"dflash_config": {"mask_token_id": MASK, "target_layer_ids": [0, 1]}}
MARKOV = {"markov_rank": RANK, "enable_confidence_head": True, "confidence_head_with_markov": True}


class DSpark(heads.DFlash):
    """DFlash whose every query gives a draft, with a bias from the token before that draft."""

    def __init__(self, config, target_ids=None):
        super().__init__(config, 2)
        width, vocab = config.hidden_size, VOCAB if target_ids is None else len(target_ids)
        self.markov_head = nn.Module()
        self.markov_head.markov_w1 = nn.Embedding(VOCAB, RANK)
        self.markov_head.markov_w2 = nn.Linear(RANK, vocab, bias=False)
        self.confidence_head = nn.ModuleDict({"proj": nn.Linear(width + RANK, 1)})
        if target_ids is not None:
            self.lm_head = nn.Linear(width, vocab, bias=False)
            self.register_buffer("d2t", target_ids - torch.arange(vocab))

    def states(self, queries, features):
        layer, context = self.layers[0], self.hidden_norm(self.fc(features))
        normed = torch.cat([context, layer.input_layernorm(queries)], dim=1)
        unmasked = normed.new_zeros(1, 1, normed.shape[1], normed.shape[1])
        residual = torch.cat([context, queries], dim=1)
        return self.norm(heads.attend(layer, self.config, normed, residual, unmasked)[:, -DRAFTS:])


def fit_dspark(config, language, target, target_ids=None):
    head = DSpark(copy.deepcopy(config), target_ids)
    lm_head, columns = (target.lm_head, ...) if target_ids is None else (head.lm_head, target_ids)

    def loss():
        known = int(torch.randint(2, 24, ()))
        text = language.sample(24, known + DRAFTS)
        taught = target(text, output_hidden_states=True)
        p = taught.logits[:, known:, columns].softmax(-1)
        anchored = pad(text[:, known, None], (0, DRAFTS - 1), value=MASK)
        features = torch.cat(taught.hidden_states[1:3], dim=-1)[:, :known]
        states = head.states(target.model.embed_tokens(anchored), features)
        previous = head.markov_head.markov_w1(text[:, known:])
        logits = lm_head(states) + head.markov_head.markov_w2(previous)
        # The confidence head learns each draft's chance of being accepted.
        chance = p.minimum(logits.detach().softmax(-1)).sum(-1, keepdim=True)
        confidence = head.confidence_head.proj(torch.cat([states, previous], -1).detach())
        return cross_entropy(logits.flatten(0, 1), p.flatten(0, 1)) + (
            binary_cross_entropy_with_logits(confidence, chance)
        )

    return fit(head, loss, 100).state_dict()


def train_all(folder):
    language = Language()  # First after the seed, so it is the one that the targets have learnt.
    shape = {**SHAPE, "max_position_embeddings": 4096}
    config = Qwen3Config(head_dim=16, num_hidden_layers=1, **shape)
    dense, deepseek = (
        AutoModelForCausalLM.from_pretrained(checkpoint(name)).requires_grad_(False)
        for name in ("target", "deepseek")
    )
    dflash = fit_dflash(heads.DFlash(copy.deepcopy(config), 2), language, dense).state_dict()
    save(folder / "block_dflash", dflash, config, "DFlashDraftModel", **LAYOUT)
    for name, target, target_ids in (
        ("dspark", dense, None),
        ("dspark_reduced", dense, DRAFT_VOCAB),
        ("dspark_deepseek", deepseek, None),
    ):
        weights, settings = fit_dspark(config, language, target, target_ids), LAYOUT | MARKOV
        if target_ids is not None:
            settings["draft_vocab_size"] = len(target_ids)
        save(folder / f"block_{name}", weights, config, "Qwen3DSparkModel", **settings)
