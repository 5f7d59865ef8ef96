"""LoRA adapters for the tiny dense target, and the models that they amount to."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.checkpoints import checkpoint

LAYER, RANK = "model.layers.1.self_attn.o_proj", 8


def save_adapter(folder, seed):
    """The paths of an adapter and of the target merged with it. Seeds may share a folder."""
    down, up = torch.randn(2, RANK, 64, generator=torch.Generator().manual_seed(seed))
    (adapter := Path(folder, f"adapter_{seed}")).mkdir(parents=True)
    matrices = {"A": down, "B": up.T.contiguous()}
    names = {f"base_model.model.{LAYER}.lora_{name}.weight": m for name, m in matrices.items()}
    save_file(names, adapter / "adapter_model.safetensors")
    config = {"r": RANK, "lora_alpha": RANK, "target_modules": ["o_proj"]}
    (adapter / "adapter_config.json").write_text(json.dumps(config))

    merged = shutil.copytree(checkpoint("target"), Path(folder, f"merged_{seed}"))
    weights = load_file(merged / "model.safetensors")
    weights[f"{LAYER}.weight"] = weights[f"{LAYER}.weight"] + up.T @ down
    save_file(weights, merged / "model.safetensors", {"format": "pt"})
    return str(adapter), str(merged)
