"""A real vLLM engine in a process of its own, since the host keeps global state."""

import multiprocessing
import os
import tempfile
import traceback
from functools import partial
from pathlib import Path

import cloudpickle

from ascend_spec.emulator import RENDEZVOUS_DIR
from tests.checkpoints import checkpoint
from tests.support.features import note_the_start

TIMEOUT_S = 600
OFF = "ascend_spec is off, and this is the stock host"

# Importing the host takes ten times as long as starting a tiny model, so it is done once.
preloaded = multiprocessing.get_context("forkserver")
preloaded.set_forkserver_preload(["tests.support.preload"])


class EngineError(Exception):
    pass


def speculating(method, drafts=3, **settings):
    """Engine arguments for the tiny target with one of its drafters."""
    config = {"method": method, "num_speculative_tokens": drafts, **settings}
    if method == "ngram":
        config |= {"prompt_lookup_min": 1, "prompt_lookup_max": 3}
    elif method in ("dspark", "dflash"):
        config.setdefault("model", checkpoint(f"block_{method}"))
    elif method != "mtp":
        config.setdefault("model", checkpoint(method))
    return {
        "model": checkpoint("mtp" if method == "mtp" else "target"),
        "speculative_config": config,
    }


def with_graphs(mode, sizes):
    return {"compilation_config": {"cudagraph_mode": mode, "cudagraph_capture_sizes": sizes}}


def with_grammar_backend(name, folder):
    """Guidance reads a token's bytes only by a decoder that it knows, so `folder` gets a copy."""
    from tokenizers import decoders

    from tests.checkpoints.language import make_tokenizer

    args = {"structured_outputs_config": {"backend": name}}
    if name != "guidance":
        return args
    tokenizer, path = make_tokenizer(), Path(folder, "tokenizer")
    tokenizer.backend_tokenizer.decoder = decoders.Sequence(
        [decoders.ByteFallback(), decoders.Fuse()]
    )
    tokenizer.save_pretrained(path)
    return args | {"tokenizer": str(path)}


def thinking_between(start, end):
    from vllm.config import ReasoningConfig

    return ReasoningConfig(reasoning_start_str=start, reasoning_end_str=end)


def thinking_up_to_l():
    """Engine arguments under which reasoning ends with the letter l."""
    plugin = str(Path(__file__).with_name("reasoning.py"))
    return {"reasoning_parser": "letters", "reasoning_parser_plugin": plugin}


def without_patch(name):
    """For `before`."""
    return partial(_take_out, name)


def _take_out(name):
    from ascend_spec.hosts import patches

    patches.PATCHES = tuple(patch for patch in patches.PATCHES if patch.name != name)


def engine_args(*, options=None, **args):
    """With a value for every setting that tests rely on and whose default differs by device."""
    if options is not None:
        args["additional_config"] = {
            **args.get("additional_config", {}),
            "ascend_spec": options,
        }
    return {
        "model": checkpoint("target"),
        "dtype": "float32",
        "max_model_len": 256,
        "kv_cache_memory_bytes": 64 << 20,
        "max_num_seqs": 32,
        "max_num_batched_tokens": 512,
        "enforce_eager": "compilation_config" not in args,
        "disable_log_stats": False,
        **args,
    }


class Engine:
    """`options` are the plugin's, `before` runs ahead of the engine, and the rest is vLLM's.

    Without `start` there is the host's process alone.
    """

    def __init__(self, *, options=None, env=None, before=None, start=True, **args):
        args = engine_args(options=options, **args) if start else None
        self._folder = tempfile.TemporaryDirectory()
        variables = {
            RENDEZVOUS_DIR: self._folder.name,  # An earlier engine may have left its port's file.
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
            "VLLM_WORKER_MULTIPROC_METHOD": "fork",
            "VLLM_ALLOW_INSECURE_SERIALIZATION": "1",  # For the probes.
            "OMP_NUM_THREADS": "1",
            **(env or {}),
        }
        self._log = Path(self._folder.name, "log")
        self._pipe, theirs = preloaded.Pipe()
        launch = cloudpickle.dumps((args, before))
        self._process = preloaded.Process(target=_host, args=(theirs, self._log, variables, launch))
        self._process.start()
        theirs.close()
        try:
            self._receive()
            # Otherwise a test of the plugin could pass on the stock host.
            assert before or OFF not in self.log, self.log[self.log.index(OFF) :][:1000]
            note_the_start(self.log)
        except BaseException:
            self.close()
            raise

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()

    @property
    def log(self):
        return self._log.read_text()

    def call(self, function, *args):
        """`function(llm, *args)` in the engine's process."""
        self._pipe.send_bytes(cloudpickle.dumps((function, args)))
        return self._receive()

    def on_workers(self, function, *args):
        """`function(worker, *args)` on every rank."""
        return self.call(lambda llm: llm.collective_rpc(function, args=args))

    def generate(self, prompts, params=None, **shared):
        """One completion a prompt. `params` holds each request's own sampling parameters."""
        params = params or [{}] * len(prompts)
        return self.call(_generate, prompts, [{**shared, **request} for request in params])

    def tokens(self, prompts, params=None, **shared):
        return [list(output.token_ids) for output in self.generate(prompts, params, **shared)]

    def metric(self, name):
        def read(llm):
            (found,) = (metric for metric in llm.get_metrics() if metric.name == f"vllm:{name}")
            return found.values if hasattr(found, "values") else found.value

        return self.call(read)

    def acceptance(self):
        """Per position, since the engine started."""
        drafts = self.metric("spec_decode_num_drafts")
        return [count / drafts for count in self.metric("spec_decode_num_accepted_tokens_per_pos")]

    def close(self):
        self._pipe.close()
        self._process.join(30)
        self._process.kill()
        self._folder.cleanup()

    def _receive(self):
        try:
            if not self._pipe.poll(TIMEOUT_S):
                raise EOFError
            error, result = self._pipe.recv()
        except EOFError:
            error, result = "the engine died or hung", None
        if error:
            raise EngineError(f"{self.log[-20_000:]}\n{error}")
        return result


def redirect_output(log):
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)


def _host(pipe, log, variables, start):
    redirect_output(log)
    os.environ.update(variables)

    import torch
    from vllm import LLM

    import tests.support.reasoning  # noqa: F401  `LLM` needs a parser before it loads a plugin.

    torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
    args, before = cloudpickle.loads(start)
    llm = None

    def launch(_):
        nonlocal llm
        if before:
            before()
        llm = args and LLM(**args)

    function, arguments = launch, ()
    while True:
        try:
            pipe.send((None, function(llm, *arguments)))
        except Exception:
            pipe.send((traceback.format_exc(), None))
        try:
            function, arguments = cloudpickle.loads(pipe.recv_bytes())
        except EOFError:
            break
    if llm is not None:
        llm.llm_engine.engine_core.shutdown()


def sampling_params(regex=None, **fields):
    from vllm import SamplingParams
    from vllm.sampling_params import StructuredOutputsParams

    grammar = regex and StructuredOutputsParams(regex=regex)
    return SamplingParams(**{"max_tokens": 24, "structured_outputs": grammar, **fields})


def _generate(llm, prompts, params):
    results = llm.generate(
        prompts, [sampling_params(**request) for request in params], use_tqdm=False
    )
    return [result.outputs[0] for result in results]
