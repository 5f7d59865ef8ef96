"""The schedule "auto" in a real engine, on a clock that ignores this machine's speed."""

from types import SimpleNamespace

import pytest

from tests.checkpoints import checkpoint
from tests.support import probes, steering
from tests.support.engine import Engine, speculating
from tests.support.host import VERIFIED_TOKENS, extended_on_v2

AUTO = {"draft_len_schedule": "auto"}
GREEDY = {"temperature": 0, "ignore_eos": True}


def with_a_clock(llm, drafter_share):
    """A step takes 1, and `drafter_share` more for each draft."""
    scheduler, clock = steering.scheduler_of(llm), SimpleNamespace(now=0.0)

    def advance(step, output):
        clock.now += 1 + drafter_share * (max(step.num_scheduled_tokens.values(), default=1) - 1)

    probes.before(scheduler, "update_from_output", advance)
    steering.controller_of(llm)._clock = lambda: clock.now


@extended_on_v2
def test_a_drafter_of_random_weights_is_switched_off(oracle):
    with Engine(**speculating("eagle3"), options=AUTO | {"lookup_drafts": 0}) as engine:
        engine.on_workers(probes.randomise_the_drafter)
        engine.call(with_a_clock, 0.2)
        for _ in range(4):
            replies = engine.tokens(["abc", "dd"], max_tokens=250, **GREEDY)
        assert replies[0][:24] == oracle.greedy("abc")
        assert engine.call(steering.settled)[0] == 0
        assert engine.metric(VERIFIED_TOKENS) < 0.2 * engine.metric("generation_tokens")
        assert "almost no draft" not in engine.log


@pytest.mark.extended
def test_a_good_drafter_of_a_costly_target_keeps_drafting():
    args = speculating("draft_model", model=checkpoint("target"))
    with Engine(**args, options=AUTO) as engine:
        engine.call(with_a_clock, 0.05)
        for _ in range(2):
            engine.tokens(["abc"], max_tokens=250, **GREEDY)
        assert engine.call(steering.settled)[0] == 3
        assert engine.metric(VERIFIED_TOKENS) > 0.6 * engine.metric("generation_tokens")
