"""What the target model alone gives, from transformers in fp32.

It runs in a process that never imports the host, which patches transformers and torch.
"""

import functools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import torch

from tests.checkpoints import checkpoint, encode
from tests.support.reference import distribution, p_value


class Oracle:
    def __init__(self):
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._target = checkpoint("target")

    def close(self):
        self._pool.shutdown()

    def logits(self, sequences):
        """The next token's logits after each of some equally long sequences."""
        return torch.tensor(self._pool.submit(_logits, self._target, sequences).result())

    def greedy(self, prompt, length=24, edit=None):
        """`edit(logits, prompt, output)` changes the logits in place before each choice."""
        prompt, output = encode(prompt), []
        while len(output) < length:
            (logits,) = self.logits([prompt + output])
            if edit:
                edit(logits, prompt, output)
            output.append(int(logits.argmax()))
        return output

    def chat(self, model, message, length):
        return self._pool.submit(_chat, model, message, length).result()

    def p_value(self, prompt, samples, allowed=None, **params):
        """The fit of whole completions to their exact joint distribution.

        A prefix is split by its next token for as long as it is expected often enough, so the
        cells partition all outcomes and depend on the model alone.
        """
        cells, frontier = {}, {(): 1.0}
        for _ in samples[0]:
            rows = self.logits([encode(prompt) + list(prefix) for prefix in frontier])
            if allowed is not None:
                rows[:, [code not in allowed for code in range(rows.shape[1])]] = -torch.inf
            for (prefix, mass), row in zip(frontier.items(), rows, strict=True):
                cells.pop(prefix, None)
                for token, p in enumerate(distribution(row, **params).tolist()):
                    cells[(*prefix, token)] = mass * p
            frontier = {
                cell: mass
                for cell, mass in cells.items()
                if cell[:-1] in frontier and mass * len(samples) >= 30
            }
            if not frontier:
                break
        index = {cell: place for place, cell in enumerate(cells)}
        found = [
            next(index[cell] for end in range(len(own)) if (cell := tuple(own[: end + 1])) in index)
            for own in samples
        ]
        return p_value(found, list(cells.values()))


@functools.cache
def _load(name):
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(1)
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).requires_grad_(False)


def _logits(name, sequences):
    return _load(name)(torch.tensor(sequences)).logits[:, -1].numpy()


def _chat(name, message, length):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": message}], add_generation_prompt=True, return_tensors="pt"
    )
    output = _load(name).generate(**inputs, max_new_tokens=length, do_sample=False)
    return tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
