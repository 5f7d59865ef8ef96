"""Turns an empty module into the stand-in for `torch_npu`."""

from types import ModuleType

import torch

from ascend_spec.emulator import (
    collectives,
    device_path,
    engine_defaults,
    host_edits,
    kv_store,
    memory,
    operators,
    runtime,
    transfer_engine,
    triton_interpreter,
)
from ascend_spec.emulator.modules import add_module, do_nothing


def install(torch_npu: ModuleType) -> None:
    vars(torch_npu).update(
        __path__=[],
        __version__=torch.__version__,
        _rendezvous_dir=collectives.reserve_rendezvous_dir(),
    )
    operators.install(torch_npu)
    runtime.install()
    memory.install()
    collectives.install()
    transfer_engine.install()
    kv_store.install()
    for name in ("torch_npu.profiler", "torch_npu.op_plugin", "torch_npu.op_plugin.atb"):
        add_module(name)
    add_module("torch_npu.op_plugin.atb._atb_ops", _register_atb_extensions=do_nothing)
    host_edits.install()
    engine_defaults.edits.install()
    device_path.edits.install()
    triton_interpreter.edits.install()
