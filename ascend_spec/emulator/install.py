"""Turns an empty module into the stand-in for `torch_npu`."""

from types import ModuleType

import torch

from ascend_spec.emulator import (
    collectives,
    engine_defaults,
    graphs,
    host_edits,
    moe_ops,
    npu_ops,
    runtime,
    triton_interpreter,
)
from ascend_spec.emulator.modules import add_module, do_nothing, lacking


def install(torch_npu: ModuleType) -> None:
    vars(torch_npu).update(
        npu_ops.EXPORTS,
        npu_grouped_matmul=graphs.kernel(moe_ops.npu_grouped_matmul),
        npu_moe_token_unpermute=moe_ops.npu_moe_token_unpermute,
        __path__=[],
        __version__=torch.__version__,
        __getattr__=lacking("torch_npu"),
        _rendezvous_dir=collectives.reserve_rendezvous_dir(),
    )
    runtime.install()
    collectives.install()
    for name in ("torch_npu.profiler", "torch_npu.op_plugin", "torch_npu.op_plugin.atb"):
        add_module(name)
    add_module("torch_npu.op_plugin.atb._atb_ops", _register_atb_extensions=do_nothing)
    add_module("acl")
    add_module("acl.rt")
    host_edits.install()
    engine_defaults.edits.install()
    triton_interpreter.edits.install()
