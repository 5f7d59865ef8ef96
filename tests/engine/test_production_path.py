"""All that a device would use, at once, gives the tokens of an eager engine."""

from tests.support import probes
from tests.support.engine import Engine, speculating, with_graphs

PROMPTS = ["abc", "ponm", "dd"]
# The batch shrinks, so later steps are padded to the one captured size.
PARAMS = [{"seed": seed, "top_p": 0.9, "max_tokens": n} for seed, n in enumerate((14, 9, 4))]


def as_on_an_accelerator():
    """`backend: "auto"` then runs the kernels' start-up check, and chooses by its result."""
    from ascend_spec import backends

    backends._is_accelerator = lambda device: True


def count_draws(worker):
    """A replayed drafter launches the kernels without running this Python code."""
    worker.draws = []
    probes.before(
        probes.verifier_of(worker).backend, "sample_draft", lambda *_: worker.draws.append(1)
    )


def run(**args):
    with Engine(
        **speculating("eagle3", 2, draft_sample_method="probabilistic"),
        dtype="bfloat16",
        max_num_seqs=3,
        **args,
    ) as engine:
        engine.on_workers(probes.replays)
        engine.on_workers(count_draws)
        tokens = engine.tokens(PROMPTS, PARAMS, ignore_eos=True)
        (replays,), (draws,) = (
            engine.on_workers(probes.replays),
            engine.on_workers(probes.recorded, "draws"),
        )
        return (tokens, engine.acceptance()), replays, len(draws), engine.log


def test_kernels_bf16_async_scheduling_full_graphs_sampled_drafts_and_top_p():
    served, replays, draws, log = run(
        before=as_on_an_accelerator, async_scheduling=True, **with_graphs("FULL_DECODE_ONLY", [9])
    )
    eager, no_replays, eager_draws, _ = run(options={"backend": "torch"}, async_scheduling=False)
    assert "sampled drafts" in log
    assert "backend=triton" in log
    assert served == eager
    assert 0 < served[1][1] < served[1][0] < 1

    decode_steps = eager_draws // 2 - 1
    assert decode_steps >= 4
    assert no_replays == 0
    assert replays >= 2 * decode_steps, "the target and the drafter each replay at every step"
    assert draws <= 2, "only the prefill may draft outside a graph"
