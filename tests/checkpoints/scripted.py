"""A model that recites given replies, and a drafter that now and then gets a token of them wrong.

Nothing is trained: each position's embedding names the next token. So the length of a prompt
chooses the reply.
"""

import random
import re
from dataclasses import dataclass

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import OPTConfig, OPTForCausalLM, PreTrainedTokenizerFast

from tests.checkpoints import EOS

WIDTH, FILLER = 256, "."
# A mark of a chat format is one token, as in the models that use it. So is each word.
MARK = r"<\|\w+\|>|<｜[\w▁]+｜>|｜DSML｜|\]<\]minimax\[>\[|</?(?:\w+:)?(?:think|tool_\w+|arg_\w+)>"  # noqa: RUF001
PIECE = re.compile(rf"{MARK}| ?[a-z_]+|[\s\S]")


@dataclass
class Scripted:
    target: str
    drafter: str
    prompts: list  # One for each reply.
    length: int

    def engine_args(self, drafts):
        drafter = {"method": "draft_model", "model": self.drafter, "num_speculative_tokens": drafts}
        return {"model": self.target, "max_model_len": self.length, "speculative_config": drafter}


def reciting(folder, replies, opening="", seed=0):
    """Each prompt ends with `opening`."""
    pieces = ["</s>", *sorted({FILLER, *PIECE.findall("".join([opening, "\n", *replies]))})]
    vocab = {piece: token for token, piece in enumerate(pieces)}
    assert len(vocab) <= WIDTH
    script, prompts = [], []
    for reply in replies:
        script += [vocab[FILLER]] * 8
        prompts.append(FILLER * (len(script) - len(PIECE.findall(opening))) + opening)
        script += [vocab[piece] for piece in PIECE.findall(reply)] + [EOS]
    script += [EOS] * 16

    tokenizer = Tokenizer(models.WordLevel(vocab, FILLER))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(PIECE.pattern), "isolated")
    tokenizer.decoder = decoders.Fuse()
    template = "{{ messages[-1].content }}"
    wrapped = PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="</s>", chat_template=template
    )
    draw = random.Random(seed)
    guesses = [vocab[FILLER] if draw.random() < 0.15 else token for token in script]
    for name, tokens in (("target", script), ("drafter", guesses)):
        _model_of(tokens, len(vocab)).save_pretrained(folder / name)
        wrapped.save_pretrained(folder / name)
    return Scripted(str(folder / "target"), str(folder / "drafter"), prompts, len(script))


def _model_of(tokens, vocab_size):
    shape = {"hidden_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 4, "ffn_dim": 16}
    shape |= {"vocab_size": vocab_size, "max_position_embeddings": len(tokens)}
    model = OPTForCausalLM(OPTConfig(eos_token_id=EOS, **shape)).requires_grad_(False)
    decoder = model.model.decoder
    for weight in decoder.layers.parameters():
        weight.zero_()
    decoder.embed_tokens.weight.copy_(torch.eye(vocab_size, WIDTH))
    # Its table starts two places ahead of position 0.
    decoder.embed_positions.weight.copy_(100 * torch.eye(WIDTH)[[EOS, *tokens, EOS]])
    return model
