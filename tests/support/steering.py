"""Takes the place of the policy's choices in an engine, and of the entropy behind its seeds."""

import itertools
import random

from ascend_spec.step.policy import Choice


def scheduler_of(llm):
    return llm.llm_engine.engine_core.engine_core.scheduler


def fix_the_entropy(worker):
    worker.model_runner._seed_source._random.seed(0)


def dictate(llm, choices):
    """Each is (length, sampled); they repeat."""
    coming = itertools.cycle(choices)
    scheduler_of(llm)._policy.choose = lambda batch_size: Choice(*next(coming))


def dictate_by_what_was_accepted(llm):
    """A new choice at every step, which depends on all that the policy sees."""
    policy, draw = scheduler_of(llm)._policy, random.Random(0)
    policy.observe = lambda choice, accepted, seconds: draw.seed(draw.random() + sum(accepted))
    longest, kinds = scheduler_of(llm).num_spec_tokens, scheduler_of(llm)._kinds
    lengths = [*range(longest + 1), longest, longest]  # A last draft is seldom reached.
    policy.choose = lambda batch_size: Choice(draw.choice(lengths), draw.choice(kinds))


def settled(llm):
    return tuple(scheduler_of(llm)._policy.settled)
