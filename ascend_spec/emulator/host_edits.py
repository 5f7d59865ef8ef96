"""Points the host at the CPU by edits in memory. No file of the host changes."""

import copy
import os
import sys
import time
from importlib.metadata import PackageNotFoundError, distribution
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch

from ascend_spec.emulator import family_edits, graphs, operators, runtime, triton_ascend
from ascend_spec.emulator.modules import ImportEdits, add_module, do_nothing, lacking
from ascend_spec.emulator.operators import context_parallel, gdn, inputs

edits, edits_v1, edits_v2 = ImportEdits(), ImportEdits(), ImportEdits()


def install() -> None:
    try:
        host = distribution("vllm-ascend")
    except PackageNotFoundError:
        return
    edits.install()
    # By its files, as a build from source may name any version.
    has_v1_runner = os.path.exists(str(host.locate_file("vllm_ascend/worker/model_runner_v1.py")))
    _install_for_v1() if has_v1_runner else _install_for_v2()
    if not host.version.startswith("0.23."):
        runtime.stand_in_for_the_accelerator()
        # vLLM copes with a missing module here, but not with a missing CUDA library.
        sys.modules["vllm.cumem_allocator"] = None  # type: ignore[assignment]


def _install_for_v1() -> None:
    edits_v1.install()
    vars(torch.ops.vllm)["triton_split_qkv_rmsnorm_mrope"] = gdn.split_gated_attention
    if find_spec("torchvision") is None:
        # The host would fail on importing what these patch.
        for name in ("patch_qwen3_5", "patch_qwen3vl"):
            name = f"vllm_ascend.patch.worker.{name}"
            sys.modules[name] = ModuleType(name)


def _install_for_v2() -> None:
    edits_v2.install()
    triton_ascend.edits.install()
    family_edits.edits.install()
    operators.install_cann_library()


@edits_v1.after("vllm_ascend")
def _with_tritons_own_gluon(module: Any) -> None:
    """0.27 puts empty modules there, since triton-ascend lacks them. Stock Triton needs its own."""
    for name in [name for name in sys.modules if name.startswith("triton.experimental")]:
        if sys.modules[name].__spec__ is None:
            del sys.modules[name]


@edits.after("torchvision.extension")
def _with_the_schemas_of_a_cuda_build(module: Any) -> None:
    """Defines the schemas of torchvision's `nms` and `qnms` if its operators did not load.

    They do not load beside a CPU torch, and it then fails on importing these two.
    """
    if not module._has_ops():
        for name in ("nms", "qnms"):
            torch.library.define(f"torchvision::{name}", "(Tensor a, Tensor b, float c) -> Tensor")


@edits_v1.after("vllm.triton_utils.importing")
def _without_triton(module: Any) -> None:
    """Hides Triton, so that the host takes its PyTorch paths, also on a machine with a GPU."""
    module.HAS_TRITON = False

    def jit(function: Any = None, **options: Any) -> Any:
        if function is None:
            return jit
        return inputs.Launchable(lacking(function.__module__)(function.__name__))

    construct = module.TritonPlaceholder.__init__

    def with_kernels_that_raise_by_name(placeholder: Any) -> None:
        construct(placeholder)
        placeholder.jit = jit

    module.TritonPlaceholder.__init__ = with_kernels_that_raise_by_name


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


@edits.after("vllm.model_executor.models.registry")
def _inspect_models_in_this_process(module: Any) -> None:
    """Makes vLLM inspect models in this process.

    It would start another, at the cost of all its imports, only to leave the device untouched.
    """
    module._run_in_subprocess = lambda inspect: inspect()


@edits.after("vllm.distributed.device_communicators.shm_broadcast")
def _waiting_without_spinning(module: Any) -> None:
    """Lets a rank sleep while it waits, since its core also does the other ranks' device work."""
    module.sched_yield = lambda: time.sleep(0.001)


@edits.after("vllm_ascend.utils")
def _without_compiled_extension(module: Any) -> None:
    """Turns off the host's compiled extension, or Dynamo would trace its failing import."""
    module._CUSTOM_OP_ENABLED = False
    add_module("vllm_ascend.vllm_ascend_C")  # Some layers import it whatever that switch says.


@edits.after("vllm_ascend.worker.worker")
def _worker_on_cpu(module: Any) -> None:
    module.torch = runtime.TorchWithoutNpu()
    runtime.keep_new_tensors_on_cpu()


@edits.after("vllm_ascend.distributed.kv_transfer.kv_p2p.mooncake_layerwise_connector")
@edits_v1.after("vllm_ascend.distributed.kv_transfer.kv_pool.ascend_store.backend.mooncake_backend")
@edits_v1.after("vllm_ascend.distributed.kv_transfer.kv_pool.ascend_store.backend.memcache_backend")
@edits.after("vllm_ascend.ops.fused_moe.token_dispatcher")
@edits_v1.after("vllm_ascend.ops.linear_op")
@edits.after("vllm_ascend.quantization.methods.w4a8")
@edits.after("vllm_ascend.quantization.methods.w4a8.w4a8")
@edits.after("vllm_ascend.quantization.methods.w8a8_dynamic")
@edits.after("vllm_ascend.quantization.methods.w8a8.w8a8_dynamic")
def _with_the_cpu_for_an_npu(module: Any) -> None:
    module.torch = runtime.TorchWithoutNpu()


@edits_v1.after("vllm_ascend.sample.sampler")
def _filters_by_sorting(module: Any) -> None:
    """Applies top-k and top-p by the host's own path for chips that lack the CANN operator."""
    module.apply_top_k_top_p = module._apply_top_k_top_p_pytorch


@edits_v1.after("vllm_ascend.attention.attention_v1")
def _with_an_fp32_cache(module: Any) -> None:
    """Reports an "auto" cache as bf16: 0.29 takes any that is not of 16 bits as quantised."""
    if dtype_of := vars(module).get("kv_cache_dtype_str_to_dtype"):
        module.kv_cache_dtype_str_to_dtype = lambda name, model: (
            torch.bfloat16 if name == "auto" else dtype_of(name, model)
        )


@edits_v1.after("vllm_ascend.worker.block_table")
def _slot_mapping_on_cpu(module: Any) -> None:
    module._compute_slot_mapping_kernel = inputs.Launchable(inputs.map_slots)
    # Later hosts have one kernel for all groups, and can do without it.
    module.MultiGroupBlockTable._can_fuse_slot_mapping = property(lambda _: False, do_nothing)


@edits_v1.after("vllm_ascend.spec_decode.dflash_proposer")
@edits_v1.after("vllm_ascend.spec_decode.dspark_proposer")
def _dflash_inputs_in_torch(module: Any) -> None:
    kernels = [name for name in vars(module) if name.startswith("copy_and_expand_dflash")]
    vars(module).update(dict.fromkeys(kernels, inputs.Launchable(inputs.lay_out_dflash_inputs)))
    module.get_vectorcore_num = runtime.returning(1)


@edits_v1.after("vllm_ascend.ops.gdn")
@edits_v2.after("vllm_ascend.attention.gdn")
def _delta_rule_in_torch(module: Any) -> None:
    module.l2norm_fwd, module.clear_ssm_states = gdn.normalise, gdn.clear_new_states
    module.chunk_gated_delta_rule = graphs.kernel(gdn.prefill_rule)


@edits_v1.after("vllm_ascend.ops.gdn")
@edits_v2.after("vllm_ascend.attention.gdn")
def _without_the_fused_prefill(module: Any) -> None:
    module._get_fla_gdn_prefill_op = do_nothing


@edits_v1.after("vllm_ascend.ops.triton.fused_gdn_gating")
def _gating_in_torch(module: Any) -> None:
    module.fused_gdn_gating_patch = gdn.npu_fused_gdn_gating


@edits_v2.after("vllm_ascend.ops.triton.fla.fused_gdn_prepare")
def _many_tokens_to_a_program(module: Any) -> None:
    """Spares the interpreter a program for each token, which took most of a prefill's time."""
    module._prepare_config = lambda tokens, *widths: (128, 1 << max(widths[:2]).bit_length())


@edits_v2.after("vllm_ascend.ops.triton.linearnorm.split_qkv_rmsnorm_mrope")
def _gated_attention_inputs_in_torch(module: Any) -> None:
    module._triton_split_qkv_rmsnorm_mrope = gdn.split_gated_attention


@edits_v1.after("vllm_ascend.patch.worker.patch_mamba_utils")
def _state_copies_in_torch(module: Any) -> None:
    """Saves states to the prefix cache by the host's own path for chips without Triton."""

    def save_states(*, num_accepted_tokens_cpu_tensor: Any, input_batch: Any, **rest: Any) -> None:
        # The kernel reads this step's counts, where some releases' torch path reads the batch's.
        batch = copy.copy(input_batch)
        batch.num_accepted_tokens_cpu = num_accepted_tokens_cpu_tensor.numpy()
        module._postprocess_mamba_align_gpu_cpu_fallback(
            num_accepted_tokens_cpu_tensor=num_accepted_tokens_cpu_tensor, input_batch=batch, **rest
        )

    module.mamba_utils.collect_mamba_copy_meta = module._collect_mamba_copy_meta_torch
    module.mamba_utils.do_mamba_copy_block = module._do_mamba_copy_block_torch
    module.mamba_utils.postprocess_mamba_align_gpu = save_states


@edits_v2.after("vllm_ascend.patch.worker.patch_mamba_utils")
def _state_indices_as_on_the_npu(module: Any) -> None:
    """Makes the host compute the aligned state indices itself, as on the NPU.

    It would leave a CPU's tensors to vLLM, which takes CUDA's alone.
    """
    module._upstream_aligned_state_indices = module.compute_aligned_state_indices


@edits.after("vllm_ascend.ops.layernorm")
def _gated_norm_in_torch(module: Any) -> None:
    module.AscendRMSNormGated.forward_oot = gdn.gated_norm


@edits_v2.after("vllm_ascend.ops.rotary_embedding")
def _rotation_in_torch(module: Any) -> None:
    module.rope_forward_triton = graphs.kernel(inputs.rotate)


@edits_v2.after("vllm_ascend.compilation.graph_fusion_pass_manager")
def _without_the_fusion_that_has_no_switch(module: Any) -> None:
    module.enable_sp = runtime.returning(False)


@edits_v2.after("vllm_ascend.ops.triton.pad_rows")
def _padding_in_torch(module: Any) -> None:
    module.pad_rows = lambda x, rows: torch.nn.functional.pad(x, (0, 0, 0, rows))


@edits_v2.after("vllm_ascend.ops.triton.dcp.dcp_a2a")
def _joining_shares_in_torch(module: Any) -> None:
    module.pack_dcp_output_lse = context_parallel.pack
    module.fused_dcp_lse_combine = context_parallel.combine
    module.can_exchange = runtime.returning(False)  # A faster kernel for the same.


@edits_v2.after("vllm_ascend.worker.v2.block_table")
def _slot_mappings_in_torch(module: Any) -> None:
    module.AscendBlockTables.compute_slot_mappings = graphs.kernel(inputs.compute_slot_mappings)
