"""What the target model alone gives, from transformers in fp32.

It runs in a process that never imports the host, which patches transformers and torch.
"""

import functools
import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from ascend_spec import sample_draft
from tests.checkpoints import checkpoint, encode
from tests.support.reference import distribution, p_value
from tests.support.simulation import make_batch


class Oracle:
    def __init__(self, model="target", **overrides):
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._known = {}
        self._target = checkpoint(model), json.dumps(overrides)

    def close(self):
        self._pool.shutdown()

    def logits(self, sequences):
        """The next token's logits after each of some equally long sequences."""
        key = tuple(map(tuple, sequences))
        if key not in self._known:
            self._known[key] = self._pool.submit(_logits, self._target, sequences).result()
        return torch.tensor(self._known[key])

    def greedy(self, prompt, length=24, edit=None):
        """`edit(logits, prompt, output)` changes the logits in place before each choice."""
        prompt, output = encode(prompt), []
        while len(output) < length:
            (logits,) = self.logits([prompt + output])
            if edit:
                edit(logits, prompt, output)
            output.append(int(logits.argmax()))
        return output

    def logprobs(self, prompt, completion):
        sequence, steps = encode(prompt) + completion[:-1], slice(len(prompt) - 1, None)
        (rows,) = torch.tensor(self._pool.submit(_logits, self._target, [sequence], steps).result())
        return rows.log_softmax(1)[range(len(completion)), completion].tolist()

    def chat(self, model, message, length):
        return self._pool.submit(_chat, model, message, length).result()

    def p_value(self, prompt, completions, allowed=None, **params):
        """The fit of completions to their exact joint distribution, three tokens at a time.

        A token's place in its exact distribution, given all before it, is uniform and independent
        of the places of the others if and only if the whole completion has the right distribution.
        """
        jitter, places = torch.Generator().manual_seed(0), []
        sequences = [encode(prompt) + tokens[:-1] for tokens in completions]
        steps = self._pool.submit(_logits, self._target, sequences, slice(len(prompt) - 1, None))
        for end, rows in enumerate(torch.tensor(steps.result()).unbind(1)):
            if allowed is not None:
                rows[:, [code not in allowed for code in range(rows.shape[1])]] = -torch.inf
            p = torch.stack([distribution(row, **params) for row in rows])
            chosen = p.gather(1, torch.tensor([[tokens[end]] for tokens in completions]))
            if not chosen.all():
                return 0.0
            share = torch.rand(len(p), generator=jitter)
            places.append((p * (p > chosen)).sum(1) + share * (p * (p == chosen)).sum(1))
        triples = (torch.stack(places, dim=1) * 3).long().clamp(max=2).view(-1, 3)
        return p_value(triples, torch.ones(3, 3, 3))

    def coupled(self, prompt, length, seed, noise=0.0, **params):
        """What `coupled` promises for a seed, with no engine and no speculation.

        `noise` is added to the logits at each step.
        """
        tokens = encode(prompt)
        for position in range(len(prompt), len(prompt) + length):
            batch = make_batch(1, method="coupled", seeds=seed, positions=position, **params)
            tokens.append(int(sample_draft(self.logits([tokens]) + noise, batch, 0)))
        return tokens[len(prompt) :]


def _first_among_ties(scores, k, dim=-1, **order):
    ranked = scores.sort(dim=dim, descending=True, stable=True)
    return type(ranked)([part.narrow(dim, 0, k) for part in ranked])


@functools.cache
def _load(name, overrides="{}"):
    import transformers

    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()  # It would list each drafter's weights.
    if overrides := json.loads(overrides):  # They make an index choose, among many ties at 0.
        torch.Tensor.topk = _first_among_ties
    if Path(name).name == "v41":  # transformers lacks it.
        from tests.checkpoints import v41

        return v41.load(name, **overrides).requires_grad_(False)
    if Path(name, "reference").exists():
        name = Path(name, "reference")
    config, kind = transformers.AutoConfig.from_pretrained(name), transformers.AutoModelForCausalLM
    config.get_text_config().update(overrides)
    if config.model_type == "glm5_next":
        kind = transformers.AutoModelForImageTextToText
    return kind.from_pretrained(name, config=config, dtype=torch.float32).requires_grad_(False)


def _logits(model, sequences, positions=-1):
    return _load(*model)(torch.tensor(sequences)).logits[:, positions].numpy()


def _chat(name, message, length):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": message}], add_generation_prompt=True, return_tensors="pt"
    )
    output = _load(name).generate(**inputs, max_new_tokens=length, do_sample=False)
    return tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
