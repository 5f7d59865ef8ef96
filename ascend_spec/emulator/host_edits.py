"""In-memory edits that point the host at the CPU. No file of the host changes."""

import sys
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch

from ascend_spec.emulator import host_kernels, runtime
from ascend_spec.emulator.modules import ImportEdits, do_nothing

edits = ImportEdits()


def install() -> None:
    edits.install()
    vars(torch.ops._C_ascend)["npu_copy_and_expand_eagle_inputs"] = (
        host_kernels.copy_and_expand_eagle_inputs
    )
    if find_spec("torchvision") is None:
        # These patch vision models, which the emulator does not run.
        for name in ("patch_qwen3_5", "patch_qwen3vl"):
            name = f"vllm_ascend.patch.worker.{name}"
            sys.modules[name] = ModuleType(name)


@edits.after("vllm.triton_utils.importing")
def _without_triton(module: Any) -> None:
    """The host then takes its PyTorch paths, also on a machine with a GPU."""
    module.HAS_TRITON = False


@edits.after("vllm_ascend.platform")
def _platform_on_cpu(module: Any) -> None:
    platform = module.NPUPlatform
    platform.device_type = "cpu"
    platform.dispatch_key = "CPU"
    platform.is_pin_memory_available = staticmethod(runtime.returning(False))
    platform.mem_get_info = staticmethod(runtime.returning((runtime.MEMORY_BYTES,) * 2))
    platform.manual_seed_all = platform.graph_pool_handle = staticmethod(do_nothing)


@edits.after("vllm.utils.torch_utils")
def _custom_ops_on_cpu(module: Any) -> None:
    register = module.direct_register_custom_op
    module.direct_register_custom_op = lambda *args, **kwargs: register(
        *args, **{**kwargs, "dispatch_key": "CPU"}
    )


@edits.after("vllm_ascend.utils")
def _without_compiled_extension(module: Any) -> None:
    """Otherwise Dynamo traces the extension's failing import."""
    module._CUSTOM_OP_ENABLED = False


@edits.after("vllm_ascend.worker.worker")
def _worker_on_cpu(module: Any) -> None:
    module.torch = runtime.TorchWithoutNpu()
    runtime.keep_new_tensors_on_cpu()


@edits.after("vllm_ascend.ops.linear_op")
def _linear_layers_on_cpu(module: Any) -> None:
    module.torch = runtime.TorchWithoutNpu()


@edits.after("vllm_ascend.worker.block_table")
def _slot_mapping_on_cpu(module: Any) -> None:
    module._compute_slot_mapping_kernel = host_kernels.SlotMappingKernel()


@edits.after("vllm_ascend.compilation.acl_graph")
def _without_graph_replay(module: Any) -> None:
    module.ACLGraphWrapper.__call__ = lambda self, *args, **kwargs: self.runnable(*args, **kwargs)
