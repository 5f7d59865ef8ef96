"""DeepSeek-V4.1 with DSpark, and without Engram. The modules have the checkpoint's names.

transformers lacks this model, so it is written out here, over whole texts and with no cache. It is
also the reference for the emulator's operators.
"""

import json
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn.functional import cross_entropy, pad, rms_norm
from transformers import PretrainedConfig

from ascend_spec.emulator.operators.hyper_connections import npu_hc_post, npu_hc_pre_v2
from tests.checkpoints import VOCAB, v4
from tests.checkpoints.deepseek import MASK, quantised
from tests.checkpoints.language import Language
from tests.checkpoints.training import fit, poisoned, save
from tests.checkpoints.v4 import (
    DRAFTS,
    EPS,
    HEADS,
    HIDDEN,
    INDEX,
    RANK,
    STREAMS,
    WIDTH,
    linear,
    norm,
)

RATIOS, KV_SOURCES, CANDIDATE_SOURCE, BLOCK = [0, 2, 1, 1], [1, 2], 2, 8
CONFIG = v4.CONFIG | v4.DSPARK
CONFIG |= {"model_type": "deepseek_v41", "num_hidden_layers": len(RATIOS), "num_hash_layers": 0}
CONFIG |= {"compress_ratios": [*RATIOS, 0], "engram_layer_ids": [], "image_token_id": 3}
CONFIG |= {"kv_source_layer_ids": KV_SOURCES, "index_source_layer_ids": [1, 2, 3]}
CONFIG |= {"candidate_source_layer_id": CANDIDATE_SOURCE, "candidate_block_size": BLOCK}
CONFIG |= {"dspark_n_routed_experts": v4.EXPERTS, "dspark_num_experts_per_tok": 2}
CONFIG |= {"candidate_topk_blocks": 64, "dspark_target_layer_ids": [2, 3]}


def among_the_best(scores, count):
    ranks = scores.argsort(dim=-1, descending=True, stable=True).argsort(-1)
    return (ranks < count) & (scores > -torch.inf)


class Attention(v4.Attention):
    def __init__(self, index, ratio):
        super().__init__(0)
        self.index, self.ratio = index, ratio
        self.theta = CONFIG["compress_rope_theta" if ratio else "rope_theta"]
        if ratio:
            parts = {"wq_b": linear(RANK, 2 * INDEX), "weights_proj": linear(HIDDEN, 2)}
            self.indexer = nn.ModuleDict(parts)
        if index in KV_SOURCES:
            self.indexer.update({"wk": linear(WIDTH, INDEX), "k_norm": norm(INDEX)})
            self.compressor = nn.ModuleDict({"wkv": linear(HIDDEN, WIDTH), "norm": norm(WIDTH)})
            self.compressor.update({"wgate": linear(HIDDEN, WIDTH)} if ratio > 1 else {})

    def compress(self, x, shared):
        windows = x[:, : x.shape[1] // self.ratio * self.ratio].unflatten(1, (-1, self.ratio))
        shares = self.compressor.wgate(windows).softmax(2) if self.ratio > 1 else 1
        latent = self.compressor.norm((shares * self.compressor.wkv(windows)).sum(2))
        firsts = torch.arange(latent.shape[1]) * self.ratio
        shared.entries = self.rotate(latent, firsts)
        shared.index_keys = self.rotate(self.indexer.k_norm(self.indexer.wk(latent)), firsts)

    def choose(self, x, low_rank, shared):
        """Returns [texts, tokens, entries]: whether a token sees a compressed entry."""
        places, entries = torch.arange(x.shape[1]), torch.arange(shared.entries.shape[1])
        queries = self.indexer.wq_b(low_rank).unflatten(2, (2, INDEX)).transpose(1, 2)
        by_head = (self.rotate(queries, places) @ shared.index_keys[:, None].mT).relu()
        scores = (by_head * self.indexer.weights_proj(x).mT[..., None]).sum(1)
        closed = (places[:, None] + 1) // self.ratio
        scores = scores.where(entries < closed, -torch.inf)
        if self.index == CANDIDATE_SOURCE:
            ranked = scores.where(entries != closed - 1, torch.inf)
            ranked = pad(ranked, (0, -len(entries) % BLOCK), value=-torch.inf)
            by_block = ranked.unflatten(2, (-1, BLOCK)).amax(3)
            kept = among_the_best(by_block, shared.config["candidate_topk_blocks"])
            shared.candidates = kept[..., entries // BLOCK]
        elif self.index > CANDIDATE_SOURCE:
            scores = scores.where(shared.candidates, -torch.inf)
        return among_the_best(scores, shared.config["index_topk"])

    def forward(self, x, shared):
        """With a `context`, which is DSpark's, the tokens also see those after them."""
        context, low_rank = shared.context, self.q_norm(self.wq_a(x))
        sources = x if context is None else torch.cat([context, x], dim=1)
        places = torch.arange(sources.shape[1])
        own = places[-x.shape[1] :]
        keys, ages = self.rotate(self.kv_norm(self.wkv(sources)), places), own[:, None] - places
        visible = (ages < CONFIG["sliding_window"]) & ((ages >= 0) | (context is not None))
        visible = visible.expand(len(x), -1, -1)
        if self.index in KV_SOURCES:
            self.compress(x, shared)
        if self.ratio:
            keys = torch.cat([keys, shared.entries], dim=1)
            visible = torch.cat([visible, self.choose(x, low_rank, shared)], dim=2)
        queries = self.rotate(self.wq_b(low_rank).unflatten(2, (HEADS, -1)).transpose(1, 2), own)
        scores = (queries @ keys[:, None].mT / WIDTH**0.5).where(visible[:, None], -torch.inf)
        shares = pad(scores - self.attn_sink[:, None, None], (0, 1)).softmax(3)[..., :-1]
        output = self.rotate(shares @ keys[:, None], -own)
        return self.wo_b(
            (output @ self.wo_a.weight.view(HEADS, RANK, -1).mT).transpose(1, 2).flatten(2)
        )


class Layer(v4.Layer):
    """A sublayer reads the streams by the weights that the sublayer before it has worked out."""

    def __init__(self, index=None, ratio=0):
        super().__init__()
        self.attn = Attention(index, ratio)

    def forward(self, streams, reads, shared):
        for name, extra in (("attn", shared), ("ffn", None)):
            fn, scale, base = (
                getattr(self, f"hc_{name}_{part}") for part in ("fn", "scale", "base")
            )
            x = getattr(self, f"{name}_norm")((reads[..., None] * streams).sum(2))
            mixes = rms_norm(streams.flatten(2), [STREAMS * HIDDEN], eps=EPS) @ fn[:STREAMS].T
            reads = (mixes * scale[0] + base[:STREAMS]).sigmoid() + EPS
            _, *mixing = npu_hc_pre_v2(streams, fn, scale, base, STREAMS, v4.SINKHORN, EPS, EPS)
            streams = npu_hc_post(getattr(self, name)(x, extra), streams, *mixing)
        return streams, reads


def through(layers, embeddings, config=CONFIG, context=None):
    """Returns the last state, and the mean of the streams ahead of each layer."""
    streams, reads, inputs = v4.as_streams(embeddings), torch.eye(STREAMS)[0], []
    shared = SimpleNamespace(config=config, context=context)
    for layer in layers:
        inputs.append(streams.mean(2))
        streams, reads = layer(streams, reads, shared)
    return (reads[..., None] * streams).sum(2), inputs


class Target(nn.Module):
    def __init__(self, config=CONFIG):
        super().__init__()
        self.embed, self.norm, self.config = nn.Embedding(VOCAB, HIDDEN), norm(), config
        self.layers = nn.ModuleList(Layer(*each) for each in enumerate(RATIOS))
        self.head = linear(HIDDEN, VOCAB)

    def forward(self, ids):
        state, inputs = through(self.layers, self.embed(ids), self.config)
        return SimpleNamespace(logits=self.head(self.norm(state)), inputs=inputs)


def load(folder, **overrides):
    target, weights = Target(CONFIG | overrides), load_file(Path(folder, "model.safetensors"))
    target.load_state_dict({name: weights[name] for name in target.state_dict()})
    return target


def fit_dspark(target, text):
    taught, head = target(text), Layer()
    features = torch.cat([taught.inputs[i] for i in CONFIG["dspark_target_layer_ids"]], dim=2)
    markov = nn.ModuleDict({"embed": nn.Embedding(VOCAB, RANK), "head": linear(RANK, VOCAB)})
    head.main_proj, head.main_norm, head.norm = linear(features.shape[2], HIDDEN), norm(), norm()
    head.markov_head = markov
    head.confidence_head = nn.ModuleDict({"proj": linear(HIDDEN + RANK, 1)})

    def loss():
        rows, known = torch.randint(len(text), (32,)), int(torch.randint(2, 16, ()))
        block = slice(known, known + DRAFTS)
        queries = target.embed(pad(text[rows, known, None], (0, DRAFTS - 1), value=MASK))
        context = head.main_norm(head.main_proj(features[rows, :known]))
        guess = target.head(head.norm(through([head], queries, context=context)[0]))
        guess = guess + markov["head"](markov["embed"](text[rows, block]))
        p = taught.logits[rows, block].softmax(2)
        return cross_entropy(guess.flatten(0, 1), p.flatten(0, 1))

    return fit(head, loss, 80)


def train_all(folder):
    language, target = Language(), Target()

    def loss():
        text = language.sample(12, 25)
        return cross_entropy(target(text[:, :-1]).logits.flatten(0, 1), text[:, 1:].flatten())

    fit(target, loss, 120)
    weights = target.state_dict() | {"embed.weight": poisoned(target.embed.weight)}
    weights |= fit_dspark(target, language.sample(128, 24)).state_dict(prefix="mtp.0.")
    described = (PretrainedConfig(), "DeepseekV41ForCausalLM")
    settings = {"model_type": "deepseek_v41", "text_config": CONFIG, "eos_token_id": 0}
    save(folder / "v41", weights, *described, **settings)
    packed, kinds = quantised(weights, 8, r"\.(w[123]|wq_[ab]|attn\.wkv)\.")
    save(folder / "v41_w8a8", packed, *described, **settings)
    (folder / "v41_w8a8/quant_model_description.json").write_text(json.dumps(kinds))
