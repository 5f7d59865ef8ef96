"""An unchanged DeepSeek command, with all that a device uses, gives an eager engine's tokens."""

from tests.support import planted_trial, probes, shapes
from tests.support.engine import Engine, with_graphs
from tests.support.host import extended_on_v2

PROMPTS = ["abc", "ponm", "dd"]
# The batch shrinks, so later steps are padded to the one captured size. The first request has no
# seed, and so gets sampled drafts.
PARAMS = [
    {"top_k": 8, "max_tokens": 14},
    {"seed": 1, "top_p": 0.9, "max_tokens": 9},
    {"temperature": 0, "max_tokens": 4},
]


def count_draws(worker):
    """A replayed drafter launches the kernels without running this Python code."""
    worker.draws = []
    backend = probes.verifier_of(worker).backend
    probes.before(backend, "sample_draft", lambda *_, **__: worker.draws.append(1))


def run(**args):
    args |= shapes.model_args("deepseek") | shapes.drafting("deepseek_mtp", 2, sampled=False)
    with Engine(**args | {"dtype": "bfloat16", "max_num_seqs": 3}) as engine:
        engine.on_workers(probes.replays)
        engine.on_workers(count_draws)
        tokens = engine.tokens(PROMPTS, PARAMS, ignore_eos=True)
        (replays,) = engine.on_workers(probes.replays)
        (draws,) = engine.on_workers(probes.recorded, "draws")
        return (tokens, engine.acceptance()), replays, len(draws), engine.log


@extended_on_v2
def test_deepseek_mtp_with_kernels_bf16_async_scheduling_and_full_graphs():
    served, replays, draws, log = run(
        before=planted_trial.passing, async_scheduling=True, **with_graphs("FULL_DECODE_ONLY", [9])
    )
    eager, no_replays, eager_draws, eager_log = run(async_scheduling=True)
    assert "drafts: mtp, sampled" in log
    assert "back end: triton, because its kernels passed" in log
    assert "back end: torch" in eager_log
    assert served == eager
    assert served[1][1] > 0

    decode_steps = eager_draws // 2 - 1
    assert decode_steps >= 4
    assert no_replays == 0
    assert replays >= 2 * decode_steps, "the target and the drafter each replay at every step"
    assert draws <= 2, "only the prefill may draft outside a graph"
