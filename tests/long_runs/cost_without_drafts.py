"""Measures what a step at K=0 costs beyond a step without speculation and the drafter's one pass.

Usage: ascend-spec emulate python -m tests.long_runs.cost_without_drafts [--graphs] [--profile]
The target has SmolLM2-360M's shape, one MTP layer and random weights. Times are this CPU's.
"""

import argparse
import cProfile
import io
import itertools
import json
import pstats
import shutil
import statistics
import tempfile
import time
from pathlib import Path

from tests.checkpoints import checkpoint
from tests.support import probes, steering
from tests.support.engine import Engine, sampling_params, with_graphs

SHAPE = {"num_hidden_layers": 32, "hidden_size": 960, "intermediate_size": 2560}
SHAPE |= {"num_attention_heads": 15, "num_key_value_heads": 5, "vocab_size": 49152}
REQUESTS, ROUNDS, STEPS = 4, 12, 4


def start_requests(llm):
    params = sampling_params(temperature=0, max_tokens=200, ignore_eos=True, detokenize=False)
    for name in range(REQUESTS):
        llm.llm_engine.add_request(str(name), "abc", params)
    time_steps(llm)


def time_steps(llm):
    """Returns the seconds of each of a few steps."""
    marks = [time.thread_time()]
    for _ in range(STEPS):
        llm.llm_engine.step()
        marks.append(time.thread_time())
    return [later - earlier for earlier, later in itertools.pairwise(marks)]


def time_the_models(worker):
    """From now on, keeps the seconds of the target's layers, and of the drafter's."""
    worker.passes = {"target": [], "drafter": []}
    runner = worker.model_runner
    has_drafter = runner.speculative_config is not None
    models = {"target": runner.get_model()}
    models |= {"drafter": probes.drafter_of(worker).model} if has_drafter else {}
    for name, model in models.items():

        def timed(*args, forward=model.forward, name=name, **kwargs):
            start = time.thread_time()
            output = forward(*args, **kwargs)
            worker.passes[name].append(time.thread_time() - start)
            return output

        model.forward = timed


def profile(llm):
    with cProfile.Profile(time.thread_time) as profiler:
        time_steps(llm)
    stats = pstats.Stats(profiler, stream=(text := io.StringIO()))
    stats.sort_stats("cumulative").print_stats("ascend_spec|spec_decode|model_runner", 70)
    return text.getvalue()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--graphs", action="store_true")
    parser.add_argument("--profile", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(checkpoint("mtp"), folder, dirs_exist_ok=True)
        config = Path(folder, "config.json")
        config.write_text(json.dumps(json.loads(config.read_text()) | SHAPE))
        shared = {"model": folder, "load_format": "dummy", "max_num_seqs": REQUESTS}
        shared |= {"kv_cache_memory_bytes": 256 << 20, "max_num_batched_tokens": 32}
        shared |= with_graphs("FULL_DECODE_ONLY", [4, 8]) if args.graphs else {}
        drafting = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 1}}
        with (
            Engine(**shared) as plain,
            Engine(**shared, **drafting, options={"draft_len_schedule": "auto"}) as at_zero,
        ):
            at_zero.call(steering.force, [(0, False)])
            measure({"no speculation": plain, "K=0": at_zero}, args.graphs)
            if args.profile:
                print(at_zero.call(profile))


def measure(engines, has_graphs):
    """The engines take turns, so that both see the same machine."""
    for engine in engines.values():
        engine.call(start_requests)
        engine.on_workers(time_the_models)
    steps = {name: [] for name in engines}
    for _ in range(ROUNDS):
        for name, engine in engines.items():
            steps[name] += engine.call(time_steps)
    for name, engine in engines.items():
        parts = {"step": steps[name]}
        if not has_graphs:  # A replay calls no model.
            passes = engine.on_workers(probes.recorded, "passes")[0]
            parts |= {part: seconds for part, seconds in passes.items() if seconds}
            parts["the rest"] = [
                step - sum(own) for step, *own in zip(*parts.values(), strict=True)
            ]
        medians = (f"{part} {1000 * statistics.median(s):.2f} ms" for part, s in parts.items())
        print(f"{name}: {', '.join(medians)}")


if __name__ == "__main__":
    main()
