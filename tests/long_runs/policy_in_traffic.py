"""Prints what "auto" reaches of the best fixed shape and of the best K, over so many seeds."""

import itertools
import sys

import numpy as np

from tests.policy.test_policy import MACHINES, SETTLING, auto, changes
from tests.support.traffic_model import Machine, Phase, simulate

WITH_ROWS = MACHINES | {"costly rows": Machine(ridge=256, drafter=0.05, row=0.04)}


def shares(machine, longest, seed):
    """Returns, for each phase once it has settled: both shares, and the changes of shape."""
    grid = itertools.product((1, 8, 64), (0.3, 0.6, 0.8), (0, 0.15, 0.5))
    phases = [Phase(size, rate, copying=copying) for size, rate, copying in grid]
    np.random.default_rng(seed).shuffle(phases)
    return {
        run.phase: (
            run.speed(since=SETTLING) / run.best_fixed_speed(longest, SETTLING, lookup=True),
            run.speed(since=SETTLING) / run.best_fixed_speed(longest, SETTLING),
            changes([choice.shape for choice in run.settled[SETTLING:]]),
        )
        for run in simulate(auto(longest, lookup=True), machine, phases, seed)
    }


def main():
    found = {
        (name, longest, seed, phase): figures
        for name, longest, seed in itertools.product(WITH_ROWS, (3, 7), range(int(sys.argv[1])))
        for phase, figures in shares(WITH_ROWS[name], longest, seed).items()
    }
    of_shape, of_length, moves = np.array([*found.values()]).T
    for name, ratios, target in (("shape", of_shape, 0.97), ("K", of_length, 0.98)):
        below = f"{(ratios < target).sum()} of {len(ratios)} under {target:.0%}"
        print(f"of the best {name}: mean {ratios.mean():.1%}, worst {ratios.min():.1%}, {below}")
    print(f"most changes: {moves.max():.0f}")
    for case, figures in found.items():
        if figures[0] < 0.97 or figures[1] < 0.98:
            print(*case, np.round(figures, 3))


if __name__ == "__main__":
    main()
