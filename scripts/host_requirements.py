"""Print what the installed vLLM needs on a CPU: its requirements less the CUDA-only ones."""

import re
from importlib.metadata import requires

CUDA_ONLY = re.compile(
    r"torch|flashinfer|nvidia|tilelang|quack|tokenspeed|humming|apache-tvm|pynv|nvtx"
    r"|fastsafetensors|instanttensor",
    re.IGNORECASE,
)

if __name__ == "__main__":
    for requirement in requires("vllm") or []:
        if "extra ==" not in requirement and not CUDA_ONLY.match(requirement):
            print(requirement)
