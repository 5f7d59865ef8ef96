"""DeepSeek-V4 with MTP, with DSpark, and quantised. The modules have the checkpoint's names.

Older transformers lack this model, so it is written out here. Only its window is trained. The
compressors are random and weak: they move every logprob, and leave the language as it is.
"""

import json

import torch
from torch import nn
from torch.nn.functional import cross_entropy, pad, rms_norm, silu, softplus
from transformers import PretrainedConfig

from ascend_spec.emulator.operators.dense import npu_rotary_mul
from ascend_spec.emulator.operators.hyper_connections import npu_hc_post, npu_hc_pre_v2
from tests.checkpoints import EOS, VOCAB
from tests.checkpoints.deepseek import MASK, quantised
from tests.checkpoints.language import Language
from tests.checkpoints.training import fit, poisoned, save

# The host's page sizes fix the widths of a head and of the index, and need both ratios.
HIDDEN, HEADS, WIDTH, ROPE, INDEX, RANK = 64, 2, 512, 64, 128, 32
STREAMS, SINKHORN, EXPERTS, RATIOS, DRAFTS, EPS = 4, 3, 4, [0, 4, 128], 3, 1e-6
CONFIG = {
    "model_type": "deepseek_v4",
    "vocab_size": VOCAB,
    "eos_token_id": EOS,
    "hidden_act": "silu",
    "hidden_size": HIDDEN,
    "num_hidden_layers": len(RATIOS),
    "compress_ratios": [*RATIOS, 0],
    "num_attention_heads": HEADS,
    "num_key_value_heads": 1,
    "o_groups": HEADS,
    "head_dim": WIDTH,
    "qk_rope_head_dim": ROPE,
    "q_lora_rank": RANK,
    "o_lora_rank": RANK,
    "sliding_window": 128,
    "index_n_heads": 2,
    "index_head_dim": INDEX,
    "index_topk": 512,
    "hc_mult": STREAMS,
    "hc_sinkhorn_iters": SINKHORN,
    "hc_eps": EPS,
    "rms_norm_eps": EPS,
    "n_routed_experts": EXPERTS,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": RANK,
    "num_hash_layers": 1,
    "scoring_func": "sqrtsoftplus",
    "routed_scaling_factor": 1.5,
    "norm_topk_prob": True,
    "swiglu_limit": 10.0,
    "max_position_embeddings": 4096,
    "rope_theta": 1e4,
    "compress_rope_theta": 16e4,
    "num_nextn_predict_layers": 1,
    "tie_word_embeddings": False,
    "dtype": "bfloat16",
    "rope_scaling": {
        "type": "yarn",
        "factor": 1.0,
        "original_max_position_embeddings": 4096,
        "beta_fast": 32,
        "beta_slow": 1,
    },
}
DSPARK = {"dspark_block_size": DRAFTS, "dspark_markov_rank": RANK, "n_mtp_layers": 1}
DSPARK |= {"dspark_noise_token_id": MASK, "dspark_target_layer_ids": [1, 2]}


def linear(inputs, outputs):
    return nn.Linear(inputs, outputs, bias=False)


def norm(width=HIDDEN):
    return nn.RMSNorm(width, EPS)


def compressor(ratio, width):
    channels = width * (2 if ratio == 4 else 1)
    parts = nn.ModuleDict({name: linear(HIDDEN, channels) for name in ("wkv", "wgate")})
    parts.ape, parts["norm"] = nn.Parameter(torch.randn(ratio, channels)), norm(width)
    nn.init.constant_(parts.norm.weight, 0.25)
    return parts.requires_grad_(False)


class Attention(nn.Module):
    def __init__(self, ratio):
        super().__init__()
        self.wq_a, self.q_norm = linear(HIDDEN, RANK), norm(RANK)
        self.wq_b = linear(RANK, HEADS * WIDTH)
        self.wkv, self.kv_norm = linear(HIDDEN, WIDTH), norm(WIDTH)
        self.wo_a, self.wo_b = linear(WIDTH, HEADS * RANK), linear(HEADS * RANK, HIDDEN)
        self.attn_sink = nn.Parameter(torch.randn(HEADS))
        self.theta = CONFIG["compress_rope_theta" if ratio else "rope_theta"]
        if ratio:
            self.compressor = compressor(ratio, WIDTH)
        if ratio == 4:
            parts = {"wq_b": linear(RANK, 2 * INDEX), "weights_proj": linear(HIDDEN, 2)}
            self.indexer = nn.ModuleDict(parts | {"compressor": compressor(ratio, INDEX)})

    def rotate(self, x, positions):
        angles = positions[:, None] * self.theta ** -(torch.arange(ROPE) // 2 * 2 / ROPE)
        rotated = npu_rotary_mul(x[..., -ROPE:], angles.cos(), angles.sin(), "interleave")
        return torch.cat([x[..., :-ROPE], rotated], dim=-1)

    def forward(self, x, context):
        """With a `context`, which is DSpark's, the tokens also see those after them."""
        sources = x if context is None else torch.cat([context, x], dim=1)
        places = torch.arange(sources.shape[1])
        own = places[-x.shape[1] :]
        keys = self.rotate(self.kv_norm(self.wkv(sources)), places)[:, None]
        queries = self.wq_b(self.q_norm(self.wq_a(x))).unflatten(2, (HEADS, -1)).transpose(1, 2)
        scores = self.rotate(rms_norm(queries, [WIDTH]), own) @ keys.mT / WIDTH**0.5
        if context is None:
            scores = scores.where(places <= own[:, None], -torch.inf)
        shares = pad(scores - self.attn_sink[:, None, None], (0, 1)).softmax(3)[..., :-1]
        grouped = self.rotate(shares @ keys, -own) @ self.wo_a.weight.view(HEADS, RANK, -1).mT
        return self.wo_b(grouped.transpose(1, 2).flatten(2))


class Expert(nn.Module):
    def __init__(self):
        super().__init__()
        self.w1, self.w3, self.w2 = linear(HIDDEN, RANK), linear(HIDDEN, RANK), linear(RANK, HIDDEN)

    def forward(self, x):
        return self.w2(silu(self.w1(x).clamp(max=10)) * self.w3(x).clamp(-10, 10))


class Moe(nn.Module):
    def __init__(self, is_hashed):
        super().__init__()
        self.experts = nn.ModuleList(Expert() for _ in range(EXPERTS))
        self.shared_experts, self.gate = Expert(), nn.Module()
        self.gate.weight = nn.Parameter(torch.randn(EXPERTS, HIDDEN) / 8)
        if is_hashed:
            self.gate.register_buffer("tid2eid", torch.rand(VOCAB, EXPERTS).topk(2).indices)
        else:  # So far apart that bf16 seldom moves a choice, which would move a logprob far.
            self.gate.register_buffer("bias", torch.tensor([9.0, 0.0, 0.0, 9.0]))

    def forward(self, x, ids):
        scores = softplus(x @ self.gate.weight.T).sqrt()
        is_hashed = hasattr(self.gate, "tid2eid")
        chosen = self.gate.tid2eid[ids] if is_hashed else (scores + self.gate.bias).topk(2).indices
        weights = scores * torch.zeros_like(scores).scatter(2, chosen, 1)
        outputs = torch.stack([expert(x) for expert in self.experts], dim=3)
        routed = (outputs * (weights / weights.sum(2, keepdim=True))[:, :, None]).sum(3)
        return CONFIG["routed_scaling_factor"] * routed + self.shared_experts(x)


def add_mixer(module, name, rows, scales):
    shapes = {"fn": (rows, STREAMS * HIDDEN), "base": (rows,), "scale": (scales,)}
    for part, shape in shapes.items():
        spread = 0.02 if part == "fn" else 0.5
        module.register_parameter(f"hc_{name}_{part}", nn.Parameter(spread * torch.randn(shape)))


def joined(module, streams):
    """The input of the LM head."""
    mixes = rms_norm(streams.flatten(2), [STREAMS * HIDDEN]) @ module.hc_head_fn.T
    weights = (mixes * module.hc_head_scale + module.hc_head_base).sigmoid()
    return module.norm((weights[..., None] * streams).sum(2))


def as_streams(x):
    return x[:, :, None].expand(-1, -1, STREAMS, -1)


class Layer(nn.Module):
    def __init__(self, ratio=0, is_hashed=False):
        super().__init__()
        self.attn, self.ffn = Attention(ratio), Moe(is_hashed)
        self.attn_norm, self.ffn_norm = norm(), norm()
        for name in ("attn", "ffn"):
            add_mixer(self, name, (2 + STREAMS) * STREAMS, 3)

    def forward(self, streams, ids=None, context=None):
        for name, extra in (("attn", context), ("ffn", ids)):
            mixer = (getattr(self, f"hc_{name}_{part}") for part in ("fn", "scale", "base"))
            x, *mixing = npu_hc_pre_v2(streams, *mixer, STREAMS, SINKHORN, EPS, EPS)
            x = getattr(self, name)(getattr(self, f"{name}_norm")(x), extra)
            streams = npu_hc_post(x, streams, *mixing)
        return streams


class Target(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.head = (
            nn.Embedding(VOCAB, HIDDEN),
            norm(),
            linear(HIDDEN, VOCAB),
        )
        self.layers = nn.ModuleList(Layer(ratio, is_hashed=not ratio) for ratio in RATIOS)
        add_mixer(self, "head", STREAMS, 1)

    def forward(self, ids):
        """The logits, and each layer's streams."""
        streams = [as_streams(self.embed(ids))]
        for layer in self.layers:
            streams.append(layer(streams[-1], ids))
        return self.head(joined(self, streams[-1])), streams[1:]


def drafter(**parts):
    head = Layer()
    add_mixer(head, "head", STREAMS, 1)
    for name, part in {"norm": norm(), **parts}.items():
        head.add_module(name, part)
    return head


def fit_mtp(target, text, p, streams):
    projections = {name: linear(HIDDEN, HIDDEN) for name in ("e_proj", "h_proj")}
    head = drafter(enorm=norm(), hnorm=norm(), **projections)

    def loss():
        rows, total = torch.randint(len(text), (8,)), 0
        state = streams[-1][rows]
        for step in (1, 2):  # The second learns from the head's own states, as later drafts do.
            embedded = head.e_proj(head.enorm(target.embed(text[rows, step:])))
            state = head(embedded[:, :, None] + head.h_proj(head.hnorm(state[:, :-1])))
            guess = target.head(joined(head, state))
            total += cross_entropy(guess.flatten(0, 1), p[rows, step:].flatten(0, 1))
        return total

    shared = {
        "emb.tok_emb.weight": poisoned(target.embed.weight),
        "head.weight": target.head.weight,
    }
    return fit(head, loss, 50).state_dict() | shared


def fit_dspark(target, text, p, streams):
    features = torch.cat([streams[i].mean(2) for i in DSPARK["dspark_target_layer_ids"]], dim=2)
    markov = {"markov_w1": nn.Embedding(VOCAB, RANK), "markov_w2": linear(RANK, VOCAB)}
    head = drafter(
        main_proj=linear(features.shape[2], HIDDEN),
        main_norm=norm(),
        markov_head=nn.ModuleDict(markov),
        confidence_head=nn.ModuleDict({"proj": linear(HIDDEN + RANK, 1)}),
    )

    def loss():
        rows, known = torch.randint(len(text), (32,)), int(torch.randint(2, 16, ()))
        block = slice(known, known + DRAFTS)
        queries = target.embed(pad(text[rows, known, None], (0, DRAFTS - 1), value=MASK))
        context = head.main_norm(head.main_proj(features[rows, :known]))
        guess = target.head(joined(head, head(as_streams(queries), context=context)))
        guess = guess + markov["markov_w2"](markov["markov_w1"](text[rows, block]))
        return cross_entropy(guess.flatten(0, 1), p[rows, block].flatten(0, 1))

    return fit(head, loss, 80).state_dict()


def train_all(folder):
    language, target = Language(), Target()

    def loss():
        text = language.sample(12, 25)
        return cross_entropy(target(text[:, :-1])[0].flatten(0, 1), text[:, 1:].flatten())

    fit(target, loss, 120)
    logits, streams = target(text := language.sample(128, 24))
    for name, fit_head, settings in (("v4", fit_mtp, {}), ("v4_dspark", fit_dspark, DSPARK)):
        head = fit_head(target, text, logits.softmax(2), streams)
        weights = target.state_dict() | {"embed.weight": poisoned(target.embed.weight)}
        weights |= {f"mtp.0.{key}": weight.clone() for key, weight in head.items()}
        described = (PretrainedConfig(), "DeepseekV4ForCausalLM")
        save(folder / name, weights, *described, **CONFIG, **settings)
        packed, kinds = quantised(weights, 8, r"\.(w[123]|wq_[ab]|attn\.wkv)\.")
        save(folder / f"{name}_w8a8", packed, *described, **CONFIG, **settings)
        (folder / f"{name}_w8a8/quant_model_description.json").write_text(json.dumps(kinds))
