"""Sets engine defaults that suit a CPU. Each applies only where the user gave none."""

import functools
import os
from typing import Any

from ascend_spec.emulator import METRIC, device_path
from ascend_spec.emulator.modules import ImportEdits

KV_CACHE_BYTES = 2 << 30
MAX_BATCHED_TOKENS = 512
MAX_SEQUENCES = 32
MAX_SEQUENCES_IN_GRAPHS = 4  # An emulated graph keeps all of its tensors.
FIT_TO_KV_CACHE = -1
KEEP_HOST_DEFAULTS = "ASCEND_SPEC_HOST_DEFAULTS"

edits = ImportEdits()


@edits.after("vllm.engine.arg_utils")
def _with_defaults(module: Any) -> None:
    create = module.EngineArgs.create_engine_config

    @functools.wraps(create)
    def create_with_defaults(args: Any, *positional: Any, **keywords: Any) -> Any:
        if os.environ.get(KEEP_HOST_DEFAULTS) != "1":
            _suit_a_cpu(args)
        _avoid_device_operators(args)
        return create(args, *positional, **keywords)

    module.EngineArgs.create_engine_config = create_with_defaults


@edits.after("vllm.entrypoints.openai.cli_args")
def _serve_on_loopback(module: Any) -> None:
    make = module.make_arg_parser

    def make_with_loopback(parser: Any) -> Any:
        parser = make(parser)
        parser.set_defaults(host="127.0.0.1")
        return parser

    module.make_arg_parser = make_with_loopback


@edits.after("vllm.v1.metrics.loggers")
def _labelled_as_emulated(module: Any) -> None:
    module.Gauge(METRIC, "The device is a CPU stand-in.", multiprocess_mode="max").set(1)


def _suit_a_cpu(args: Any) -> None:
    if args.dtype == "auto":
        args.dtype = "float32"  # Most CPUs have no 16-bit arithmetic.
    if args.kv_cache_memory_bytes is None:
        args.kv_cache_memory_bytes = KV_CACHE_BYTES
    if args.max_model_len is None:
        args.max_model_len = FIT_TO_KV_CACHE
    if args.max_num_seqs is None:
        most = MAX_SEQUENCES_IN_GRAPHS if device_path.is_on() else MAX_SEQUENCES
        args.max_num_seqs = min(most, args.max_num_batched_tokens or most)
    if args.max_num_batched_tokens is None and args.enable_chunked_prefill is not False:
        args.max_num_batched_tokens = max(MAX_BATCHED_TOKENS, 8 * args.max_num_seqs)

    compilation = args.compilation_config
    asked = (compilation.mode, compilation.cudagraph_mode, compilation.cudagraph_capture_sizes)
    is_open = all(setting is None for setting in (*asked, args.cudagraph_capture_sizes))
    if is_open and not device_path.is_on():
        args.enforce_eager = True


def _avoid_device_operators(args: Any) -> None:
    """Turns off, by default, the fusions and the graph compiler that emit device-only operators."""
    fusions = ("fuse_norm_quant", "fuse_qknorm_rope", "fuse_muls_add", "enable_npugraph_ex")
    additional = {"enable_cpu_binding": False, **(args.additional_config or {})}
    additional["ascend_compilation_config"] = {
        **dict.fromkeys(fusions, False),
        **additional.get("ascend_compilation_config", {}),
    }
    args.additional_config = additional
