"""Takes the place of the policy's choices in an engine."""

import itertools
import random
import time

from ascend_spec.policy.choice import Choice
from tests.support import probes


def scheduler_of(llm):
    return llm.llm_engine.engine_core.engine_core.scheduler


def controller_of(llm):
    return scheduler_of(llm).draft_controller


def force(llm, choices):
    """Each has the fields of a `Choice`; they repeat."""
    coming = itertools.cycle(choices)
    controller_of(llm)._policy.choose = lambda batch_size: Choice(*next(coming))


def force_by_what_was_accepted(llm):
    """A new choice at every step, which depends on all that the policy sees."""
    controller, draw = controller_of(llm), random.Random(0)
    policy, longest = controller._policy, controller.num_spec_tokens
    policy.observe = lambda choice, accepted, seconds: draw.seed(draw.random() + sum(accepted))
    plan, policy.has_faded = controller.plan, controller.plan.rescues
    lengths = [*range(longest + 1), longest, longest]  # A last draft is seldom reached.
    shapes = [*map(plan.shape_of, lengths), *plan.further_shapes]

    def choose(batch_size):
        replaces = plan.rescues and draw.random() < 0.3
        return Choice(0, draw.choice(controller._kinds), 0, replaces).shaped(draw.choice(shapes))

    policy.choose = choose


def rescue_in_turns(llm):
    """Long matches replace the drafts in some steps, and in some no context is followed."""
    policy, draw = controller_of(llm)._policy, random.Random(0)
    choose = type(policy).choose

    def in_turns(batch_size):
        choice = choose(policy, batch_size)
        policy.has_faded = draw.random() < 0.85
        return choice._replace(replaces=policy.has_faded and draw.random() < 0.7)

    if controller_of(llm).plan.rescues:
        policy.choose = in_turns


def never_rescue(llm):
    policy = controller_of(llm)._policy
    policy.choose = lambda size: type(policy).choose(policy, size)._replace(replaces=False)


def settled(llm):
    return tuple(controller_of(llm)._policy.settled[:2])


def wait_for_grammars(llm):
    """A grammar compiles in a thread, which would let other requests overtake its own."""
    scheduler = scheduler_of(llm)

    def wait(*args, **kwargs):
        for request in scheduler.requests.values():
            while request.use_structured_output and not request.structured_output_request.grammar:
                time.sleep(0.01)

    probes.before(scheduler, "schedule", wait)
