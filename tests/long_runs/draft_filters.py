"""Measures what a drafter loses by leaving out top-p, or by putting a min-p in its place.

It works out the mean acceptance length at K=3 from p and q, along the target's own replies.
"""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from ascend_spec.tools.acceptance.prompts import BUILT_IN, read_prompts
from tests.support.reference import distribution

NAMES = [f"HuggingFaceTB/SmolLM2-{size}M-Instruct" for size in (360, 135)]
SETTINGS = (1.0, 0.95), (1.0, 0.9), (0.6, 0.95), (0.7, 0.8), (1.0, 0.5)  # Temperature and top-p.
SHARES = 0.1, 0.2, 0.4  # Of 1 - top_p, as a min-p.


def logits_along_replies():
    """Returns the target's [tokens, V] logits, and the drafter's."""
    tokenizer = AutoTokenizer.from_pretrained(NAMES[0], padding_side="left")
    models = [AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32) for name in NAMES]
    chats = [prompt.messages for prompt in read_prompts(BUILT_IN)]
    prompts = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
    )
    sampling = {"do_sample": True, "temperature": 1.0, "top_p": 0.95, "top_k": 0}
    texts, start = (
        models[0].generate(**prompts, **sampling, max_new_tokens=64),
        prompts["input_ids"].shape[1],
    )
    found = [[], []]
    for text, mask in zip(texts, prompts["attention_mask"], strict=True):
        count = int((text[start:] != tokenizer.pad_token_id).sum())
        token_ids = text[None, start - int(mask.sum()) : start + count]
        for rows, model in zip(found, models, strict=True):
            rows.append(model(token_ids).logits[0, -count - 1 : -1])
    return map(torch.cat, found)


def mean_length(p, draft, temperature, **filters):
    overlaps = [
        torch.minimum(target, distribution(row, temperature, **filters)).sum()
        for target, row in zip(p, draft, strict=True)
    ]
    return 1 + float(torch.stack(overlaps).unfold(0, 3, 1).cumprod(1).sum(1).mean())


def main():
    torch.manual_seed(0)
    target, draft = logits_along_replies()
    print(f"{len(target)} tokens. Temperature, top-p; top-p, no filter, min-p at {SHARES}")
    for temperature, top_p in SETTINGS:
        p = [distribution(row, temperature, top_p=top_p) for row in target]
        choices = {"top_p": top_p}, {}, *({"min_p": share * (1 - top_p)} for share in SHARES)
        lengths = (f"{mean_length(p, draft, temperature, **choice):.3f}" for choice in choices)
        print(temperature, top_p, *lengths, flush=True)


if __name__ == "__main__":
    with torch.inference_mode():
        main()
