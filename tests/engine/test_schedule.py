"""`draft_len_schedule` shortens the work itself, down to no drafts and back."""

import itertools
import re

import pytest

from tests.checkpoints import checkpoint
from tests.support import probes, shapes, steering
from tests.support.engine import Engine, speculating, with_graphs
from tests.support.host import IS_V1, VERIFIED_TOKENS, on_v1

SCHEDULE = {"draft_len_schedule": {"1": 3, "2": 1}}
DRAFT_LEN = {1: 3, 2: 1, 3: 0}
GRAMMAR = "[a-j]{30}"
each_scheduling = pytest.mark.parametrize(
    "asynchronous",
    [pytest.param(False, id="sync", marks=on_v1), pytest.param(True, id="async")],
)


def come_and_go(llm, arrivals):
    """`arrivals` maps a step to the request that joins then. Returns each request's completion."""
    from tests.support.engine import sampling_params

    engine, done = llm.llm_engine, {}
    steering.wait_for_grammars(llm)
    for step in range(1000):
        if step in arrivals:
            prompt, params = arrivals[step]
            engine.add_request(str(step), prompt, sampling_params(**params))
        done |= {out.request_id: out.outputs[0] for out in engine.step() if out.finished}
        if len(done) == len(arrivals):
            return [done[str(step)] for step in arrivals]
    raise TimeoutError


def arrivals(**first):
    """The batch goes 1, 2, 3, 2, 1."""
    greedy = {"temperature": 0}
    return {
        0: ("abc", {**greedy, "max_tokens": 44, **first}),
        2: ("ponm", {**greedy, "max_tokens": 16}),
        5: ("dd", {**greedy, "max_tokens": 4}),
    }


@each_scheduling
def test_passes_and_rows_follow_the_schedule_and_the_drafter_stays_warm(oracle, asynchronous):
    args = speculating("draft_model", model=checkpoint("target"))
    with Engine(**args, options=SCHEDULE, async_scheduling=asynchronous) as engine:
        engine.on_workers(probes.record_steps)
        outputs = engine.call(come_and_go, arrivals())
        (steps,) = engine.on_workers(probes.recorded, "steps")
        drafted = engine.metric(VERIFIED_TOKENS)
        assert engine.metric("spec_decode_num_accepted_tokens") == drafted > 20

    for output, (prompt, params) in zip(outputs, arrivals().values(), strict=True):
        assert output.token_ids == oracle.greedy(prompt, params["max_tokens"])
    sizes = [len(step["rows"]) for step in steps]
    assert re.fullmatch("1+2+3+2+1+", "".join(map(str, sizes)))
    assert [step["drafter_passes"] for step in steps] == [max(DRAFT_LEN[size], 1) for size in sizes]
    # The first request's last steps may be cut short by its length limit.
    rows_of_the_first = [step["rows"][0] for step in steps[1:-1]]
    assert rows_of_the_first == [DRAFT_LEN[size] + 1 for size in sizes[:-2]]


@each_scheduling
@pytest.mark.extended
def test_a_grammar_under_graphs_across_every_change_of_length(asynchronous):
    def run(**args):
        with Engine(
            **speculating("eagle3", draft_sample_method="probabilistic"),
            options={**SCHEDULE, "verification": "coupled"},
            async_scheduling=asynchronous,
            max_num_seqs=3,
            **args,
        ) as engine:
            engine.on_workers(probes.record_steps)
            outputs = engine.call(come_and_go, arrivals(regex=GRAMMAR, temperature=1, seed=1))
            (steps,) = engine.on_workers(probes.recorded, "steps")
            return [output.text for output in outputs], steps, engine.acceptance()

    texts, steps, acceptance = run(**with_graphs("FULL_AND_PIECEWISE", [4, 12]))
    assert re.fullmatch(GRAMMAR, texts[0])
    assert {step["rows"][0] for step in steps} >= {1, 2, 4}
    assert not [step for step in steps if not step["replays"]], "these fell back to eager mode"
    masked = [step for step in steps[1:] if step["mask_rows"] is not None]
    assert len(masked) > 8
    expected = [probes.mask_rows_for(step["rows"][0], 3) for step in masked]
    assert [step["mask_rows"] for step in masked] == expected
    eager_texts, _, eager_acceptance = run()
    assert (texts, acceptance) == (eager_texts, eager_acceptance)


def shape(name, model, *marks, drafter=None, **args):
    return pytest.param(model, drafter or {}, args, id=name, marks=marks)


EXTENDED = pytest.mark.extended
FLASHCOMM = {"tensor_parallel_size": 2, "enable_expert_parallel": True}
FLASHCOMM["additional_config"] = {"enable_flashcomm1": True}


@pytest.mark.parametrize(
    ("model", "drafter", "args"),
    [
        shape("MLA", "deepseek", *[] if IS_V1 else [EXTENDED]),
        shape("GQA", "target", EXTENDED),
        shape("GQA, sync", "target", EXTENDED, on_v1, async_scheduling=False),
        shape("eager drafter", "deepseek", EXTENDED, on_v1, drafter={"enforce_eager": True}),
        shape("FlashComm1", "deepseek", EXTENDED, on_v1, **FLASHCOMM),
        shape("sparse attention", "deepseek_v32", EXTENDED, on_v1),
    ],
)
def test_each_length_replays_a_full_graph_of_its_own(model, drafter, args):
    """One request leaves early, so that the graphs are padded too."""
    requests = [
        {"regex": "[a-j]{90}", "seed": 1, "max_tokens": 60},
        {"temperature": 0, "max_tokens": 60},
        {"seed": 2, "max_tokens": 24},
    ]
    lengths = [length for length in (0, 2, 1, 3, 0, 3) for _ in range(4)]
    dense = speculating("eagle3", draft_sample_method="probabilistic")
    drafting = dense if model == "target" else shapes.drafting("mtp", **drafter)

    def run(**graphs):
        options = {"draft_len_schedule": "auto", "verification": "coupled"}
        with Engine(**shapes.model_args(model) | drafting, options=options, **graphs) as engine:
            engine.call(steering.force, [(length, True) for length in lengths])
            engine.call(steering.wait_for_grammars)
            engine.on_workers(probes.record_steps)
            replies = shapes.InProcess(engine).complete(["abc", "dd", "p"], requests, top_k=8)
            steps = engine.on_workers(probes.recorded, "steps")[0]
            return replies, steps, engine.acceptance(), engine.log

    replies, steps, acceptance, log = run(**with_graphs("FULL_DECODE_ONLY", [8, 16]), **args)
    decoding = [step for step in steps[3:] if len(set(step["rows"])) == 1]
    assert {step["rows"][0] for step in decoding if step["mask_rows"]} == {1, 2, 3, 4}
    assert not [step for step in decoding if not step["replays"]], "these ran in eager mode"
    if IS_V1:
        assert "further full graphs, of at most 32" in log
    # A captured drafter leaves its graph only where it makes more or fewer drafts than the step
    # verifies: the length has changed, or the grammar cut the drafts short.
    if IS_V1 and not drafter and model != "deepseek_v32":
        for step, length in list(zip(steps, itertools.cycle(lengths)))[3:]:
            if step in decoding:
                assert bool(step["drafter_passes"]) == (step["rows"][0] != length + 1), step
    in_eager_mode, _, eager_acceptance, _ = run(async_scheduling=args.get("async_scheduling"))
    shapes.assert_same(replies, in_eager_mode, model, shapes.MLA_PREFILL)
    assert acceptance == eager_acceptance
