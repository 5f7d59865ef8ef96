"""Makes logits of the real model pair, with their tokens spread over a larger vocabulary."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

_TEXT = (
    "The river rose in the night, and by morning the lower field was under water. "
    "def area(radius): return 3.14159 * radius ** 2. Why do leaves change colour in autumn?"
)


def target_and_draft(rows: int, vocab: int) -> list[torch.Tensor]:
    """Returns [rows, vocab] of each. The added tokens repeat the real ones, and are less likely."""
    found = []
    for size in ("360M", "135M"):
        name = f"HuggingFaceTB/SmolLM2-{size}-Instruct"
        tokens = AutoTokenizer.from_pretrained(name)(_TEXT, return_tensors="pt").input_ids
        with torch.inference_mode():
            model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
            logits = model(tokens).logits[0, -rows:]
        copies = [logits - 6 * copy for copy in range(-(-vocab // logits.shape[1]))]
        order = torch.randperm(vocab, generator=torch.Generator().manual_seed(0))
        found.append(torch.cat(copies, dim=1)[:, order].bfloat16())
    return found
