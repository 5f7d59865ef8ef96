"""A dense target in which every other layer has a short sliding window, and its EAGLE3 head."""

from transformers import LlamaConfig, MinistralConfig, MinistralForCausalLM

from tests.checkpoints import heads
from tests.checkpoints.language import Language
from tests.checkpoints.publishing import name_the_layers
from tests.checkpoints.training import (
    AUX_LAYERS,
    DRAFT_VOCAB,
    SHAPE,
    fit_head,
    fit_language_model,
    poisoned,
    save,
)

KINDS = ["sliding_attention", "full_attention"] * 2


def train_all(folder):
    language, sizes = Language(), {"head_dim": 16, "num_hidden_layers": len(KINDS)}
    config = MinistralConfig(**SHAPE, **sizes, sliding_window=8, layer_types=KINDS)
    target = fit_language_model(MinistralForCausalLM(config), language, steps=160, length=32)
    weights = target.state_dict()
    weights |= {"model.embed_tokens.weight": poisoned(target.model.embed_tokens.weight)}
    save(folder / "windowed", weights, config, "MistralForCausalLM")
    name_the_layers(folder / "windowed", KINDS)
    llama = LlamaConfig(num_hidden_layers=1, **SHAPE)
    eagle3 = fit_head(heads.Eagle3(llama, DRAFT_VOCAB), language, target).state_dict()
    layout = {"draft_vocab_size": len(DRAFT_VOCAB), "eagle_aux_hidden_state_layer_ids": AUX_LAYERS}
    save(folder / "windowed_eagle3", eagle3, llama, "LlamaForCausalLMEagle3", **layout)
