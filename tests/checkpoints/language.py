"""The made-up language that the checkpoints learn, and its tokenizer."""

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.checkpoints import EOS, LETTERS, VOCAB, encode


class Language:
    """A letter depends on the two before it, so a model must use its attention."""

    def __init__(self):
        size = len(LETTERS)
        logits = 2.0 * torch.randn(1, size, size) + 1.5 * torch.randn(size, 1, size)
        self._next = logits.softmax(-1)

    def sample(self, rows, length):
        letters = list(torch.randint(len(LETTERS), (2, rows)))
        while len(letters) < length:
            letters.append(self._next[letters[-2], letters[-1]].multinomial(1)[:, 0])
        return torch.tensor(encode(LETTERS))[torch.stack(letters, dim=1)]


def make_tokenizer():
    vocab = {"</s>" if code == EOS else chr(code): code for code in range(VOCAB)}
    tokenizer = Tokenizer(models.BPE(vocab, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
    tokenizer.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        eos_token="</s>",
        chat_template="{% for message in messages %}{{ message.content }}{% endfor %}ab",
    )
