"""Emulates HCCL with gloo on loopback."""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch.distributed as dist

from ascend_spec.emulator import RENDEZVOUS_DIR, graph_limit, graphs
from ascend_spec.emulator.modules import ImportEdits, add_module

edits = ImportEdits()


def install() -> None:
    edits.install()
    init_process_group, new_group = dist.init_process_group, dist.new_group

    def init_with_gloo(backend: Any = None, init_method: str | None = None, **kwargs: Any) -> None:
        if init_method and init_method.startswith("tcp://"):
            init_method = _file_store(port=init_method.rpartition(":")[2])
        elif init_method == "env://":  # As under torchrun.
            init_method = _file_store(port=os.environ["MASTER_PORT"])
        init_process_group("gloo", init_method=init_method, **kwargs)

    def new_gloo_group(ranks: Any = None, *args: Any, **kwargs: Any) -> Any:
        kwargs.update(backend="gloo", pg_options=None)
        return new_group(ranks, *args, **kwargs)

    vars(dist).update(
        init_process_group=init_with_gloo, new_group=new_gloo_group, is_hccl_available=lambda: True
    )
    # Gloo reduces into a buffer of its own and copies from it, and a replay must repeat both.
    vars(dist)["reduce_scatter_tensor"] = graphs.kernel(dist.reduce_scatter_tensor)
    setattr(dist.ProcessGroupGloo, "get_hccl_comm_name", lambda group, rank: "gloo")  # noqa: B010
    add_module(
        "torch_npu._C",
        _NPUTaskGroupHandle=object,
        _weak_ref_tensor=lambda tensor: tensor,
        _npu_endAllocateCurrentStreamToPool=graph_limit.end_allocating_to_pool,
    )
    hccl = type("ProcessGroupHCCL", (), {"Options": type("Options", (), {})})
    add_module("torch_npu._C._distributed_c10d", ProcessGroupHCCL=hccl)


@edits.after("vllm.distributed.utils")
def _engines_meet_in_a_file(module: Any) -> None:
    """Makes the data-parallel engines of a MoE model meet in a file.

    They form a group apart from their workers'.
    """
    rendezvous, create_tcp_store = module.rendezvous, module.create_tcp_store

    def in_a_file(url: str, *args: Any, **kwargs: Any) -> Iterator[Any]:
        return rendezvous(_file_store(port=f"engines-{url.rpartition(':')[2]}"), *args, **kwargs)

    def unless_it_hands_out_ports(host: str, port: int, **kwargs: Any) -> Any:
        # 0.35 agrees on ports through one more store. Port 0 tells it that there is none.
        if kwargs.get("world_size") == -1:
            return SimpleNamespace(port=0)
        return create_tcp_store(host, port, **kwargs)

    vars(module).update(rendezvous=in_a_file, create_tcp_store=unless_it_hands_out_ports)


@edits.after("vllm.v1.executor.ray_executor_v2")
def _actors_meet_in_a_file(module: Any) -> None:
    """The first actor would open a TCP store. Here its port only names the file."""
    module.TCPStore = lambda **settings: SimpleNamespace(port=1024 + os.getpid() % 64_000)


def _file_store(port: str) -> str:
    """Returns the URI of the file where ranks meet: torch's TCP store listens on all interfaces."""
    return Path(os.environ[RENDEZVOUS_DIR], port).as_uri()


def reserve_rendezvous_dir() -> "tempfile.TemporaryDirectory[str] | None":
    """Makes and returns the folder where ranks meet, or returns None if there is one already.

    The first emulated process makes the folder, which its children inherit.
    """
    if os.path.isdir(os.environ.get(RENDEZVOUS_DIR, "")):
        return None
    folder = tempfile.TemporaryDirectory(prefix="ascend-spec-", ignore_cleanup_errors=True)
    os.environ[RENDEZVOUS_DIR] = folder.name
    return folder
