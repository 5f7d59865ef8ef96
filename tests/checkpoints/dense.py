"""Trains a dense target with a draft model and three draft heads, and a MoE pair."""

from transformers import (
    LlamaConfig,
    Qwen2Config,
    Qwen2ForCausalLM,
    Qwen3MoeConfig,
    Qwen3MoeForCausalLM,
)

from tests.checkpoints import heads
from tests.checkpoints.language import Language, make_tokenizer
from tests.checkpoints.training import (
    AUX_LAYERS,
    DRAFT_VOCAB,
    SHAPE,
    fit_head,
    fit_language_model,
    poisoned,
    save,
)


def dense(layers):
    return Qwen2ForCausalLM(Qwen2Config(num_hidden_layers=layers, **SHAPE))


def with_experts(layers):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    experts["experts_implementation"] = "eager"
    config = Qwen3MoeConfig(num_hidden_layers=layers, head_dim=16, **experts, **SHAPE)
    return Qwen3MoeForCausalLM(config)


def train_all(folder):
    language = Language()
    target = fit_language_model(dense(layers=4), language, steps=300)
    weights = target.state_dict()
    save(folder / "target", weights, target.config, "Qwen2ForCausalLM")

    embeddings = {"model.embed_tokens.weight": poisoned(weights["model.embed_tokens.weight"])}
    save(folder / "poisoned", weights | embeddings, target.config, "Qwen2ForCausalLM")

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
