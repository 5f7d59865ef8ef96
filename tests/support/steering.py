"""Takes the place of the policy's choices in an engine."""

import itertools
import random
import time

from ascend_spec.policy.draft_policy import Choice
from tests.support import probes


def scheduler_of(llm):
    return llm.llm_engine.engine_core.engine_core.scheduler


def controller_of(llm):
    return scheduler_of(llm).draft_controller


def force(llm, choices):
    """Each is (length, sampled); they repeat."""
    coming = itertools.cycle(choices)
    controller_of(llm)._policy.choose = lambda batch_size: Choice(*next(coming))


def force_by_what_was_accepted(llm):
    """A new choice at every step, which depends on all that the policy sees."""
    controller, draw = controller_of(llm), random.Random(0)
    policy, longest = controller._policy, controller.num_spec_tokens
    policy.observe = lambda choice, accepted, seconds: draw.seed(draw.random() + sum(accepted))
    lengths = [*range(longest + 1), longest, longest]  # A last draft is seldom reached.
    policy.choose = lambda batch_size: Choice(draw.choice(lengths), draw.choice(controller._kinds))


def settled(llm):
    return tuple(controller_of(llm)._policy.settled)


def wait_for_grammars(llm):
    """A grammar compiles in a thread, which would let other requests overtake its own."""
    scheduler = scheduler_of(llm)

    def wait(*args, **kwargs):
        for request in scheduler.requests.values():
            while request.use_structured_output and not request.structured_output_request.grammar:
                time.sleep(0.01)

    probes.before(scheduler, "schedule", wait)
