"""An offline engine's texts follow from its seed and its requests, and from no clock."""

import itertools
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from ascend_spec.emulator import RENDEZVOUS_DIR
from tests.support import probes, steering
from tests.support.engine import Engine, sampling_params, speculating
from tests.support.features import runs
from tests.support.host import IS_V1, extended_on_v2
from tests.support.server import SMALL_AND_EAGER, as_flags, free_port, serve
from tests.support.traffic import run

LONG = {"max_tokens": 240 if IS_V1 else 40, "top_k": 8, "ignore_eos": True}


def slow_while_sampling(llm):
    """On this clock a server would soon draft by argmax."""
    controller, now = steering.controller_of(llm), [0.0]

    def clock():
        now[0] += 9 if controller.choice.sampled else 1
        return now[0]

    controller._clock = clock


def texts(engine, arrivals=None):
    return [reply.text for reply in engine.call(run, [("abc", LONG)] * 4, arrivals)]


@extended_on_v2
def test_the_same_seed_gives_the_same_texts_whatever_the_clock_and_the_batches():
    with Engine(**speculating("eagle3"), seed=0) as engine:
        first, second = texts(engine), texts(engine)
    assert len({*first, *second}) == 8
    with Engine(**speculating("eagle3"), seed=0) as engine:
        engine.call(slow_while_sampling)
        assert [texts(engine, [0, 1, 1, 4]), texts(engine)] == [first, second]
    with Engine(**speculating("eagle3"), seed=1) as engine:
        assert not set(texts(engine)) & set(first)


@pytest.mark.extended
def test_an_engine_core_in_its_own_process_repeats_each_of_n_samples():
    def samples(llm):
        (result,) = llm.generate(["abc"], sampling_params(n=3, **LONG), use_tqdm=False)
        return [output.text for output in result.outputs]

    runs = []
    for apart in "01":
        with Engine(**speculating("mtp"), env={"VLLM_ENABLE_V1_MULTIPROCESSING": apart}) as engine:
            runs.append(engine.call(samples))
    assert runs[0] == runs[1]
    assert len(set(runs[0])) == 3


@extended_on_v2
def test_two_servers_with_one_command_draw_independently(tmp_path):
    args, replies = speculating("eagle3"), set()
    flags = [*SMALL_AND_EAGER, *as_flags({"speculative_config": args["speculative_config"]})]
    for name in "ab":
        with serve(args["model"], *flags, "--seed", "0", log_file=tmp_path / name) as server:
            asked = {"prompt": "abc", "extra_body": {"top_k": 8}, "max_tokens": 24}
            replies.add(
                server.client.completions.create(model=server.model, **asked).choices[0].text
            )
            assert "sampled or argmax, whichever is faster" in server.log_file.read_text()
    assert len(replies) == 2


def choices_on_an_erratic_clock(llm, rank):
    draw, choices = random.Random(rank), []
    ticks = itertools.accumulate(draw.expovariate(1) * (1 + rank) for _ in itertools.count())
    controller = steering.controller_of(llm)
    is_own_clock = controller._clock is time.perf_counter
    time.perf_counter = lambda: next(ticks)
    if is_own_clock:
        controller._clock = time.perf_counter
    probes.before(controller, "configure", lambda step: choices.append(controller.choice))
    return [reply.text for reply in run(llm, [("abc", LONG)] * 2)], choices


@pytest.mark.extended
@pytest.mark.parametrize("options", [{}, {"draft_len_schedule": "auto"}], ids=["default", "auto"])
@runs("external_launcher")
def test_ranks_with_a_scheduler_each_choose_alike(options, tmp_path):
    def start(rank):
        env = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2"} | meeting
        launcher = {"distributed_executor_backend": "external_launcher", "tensor_parallel_size": 2}
        engine = Engine(**speculating("eagle3"), **launcher, seed=0, options=options, env=env)
        return stack.enter_context(engine).call(choices_on_an_erratic_clock, rank)

    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    meeting[RENDEZVOUS_DIR] = str(tmp_path)
    with ExitStack() as stack, ThreadPoolExecutor(2) as pool:
        first, second = pool.map(start, range(2))
    assert first == second
    assert (len(set(first[1])) > 1) == bool(options)
