"""Turns transformers' models into checkpoints as their makers publish them."""

import json
import re
import tempfile
from pathlib import Path

from safetensors.torch import load_file

from tests.checkpoints.deepseek import published, quantised
from tests.checkpoints.training import poisoned, save


def as_published(model):
    """Returns the weights under the checkpoint's names, with each matrix apart."""
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        saved = load_file(Path(folder, "model.safetensors"))
    weights = dict(published({n: w for n, w in saved.items() if w.ndim == 3 and ".experts." in n}))
    for name, weight in saved.items():
        if name.endswith(".gate_up_proj.weight"):
            for part, half in zip(("gate", "up"), weight.chunk(2), strict=True):
                weights[name.replace("gate_up", part)] = half.clone()
        elif weight.ndim != 3 or ".experts." not in name:
            weights[name] = poisoned(weight) if "embed_tokens" in name else weight.clone()
    return weights


def renamed(weights, replacements):
    for pattern, replacement in replacements.items():
        weights = {re.sub(pattern, replacement, name): weight for name, weight in weights.items()}
    return weights


def name_the_layers(folder, kinds):
    """`save` leaves their kinds out, as releases of transformers disagree on the usual ones."""
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"layer_types": kinds}))


def save_with_quantised(folder, weights, config, architecture, expert_bits):
    """Saves the model, and beside it a form whose routed experts are quantised. Returns both."""
    settings = {"dtype": "bfloat16"}
    save(folder, weights, config, architecture, **settings)
    packed, kinds = quantised(weights, expert_bits, r"\.experts\.")
    other = folder.with_name(f"{folder.name}_w{expert_bits}a8")
    save(other, packed, config, architecture, **settings)
    if kinds_of_layer := getattr(config, "layer_types", None):
        for each in (folder, other):
            name_the_layers(each, kinds_of_layer)
    (other / "quant_model_description.json").write_text(json.dumps(kinds))
    return folder, other
