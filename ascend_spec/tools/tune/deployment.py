"""Drives a running deployment whose schedule is "auto", and reads what that chose and timed.

Its engines try the shapes by themselves, so nothing here changes a server.
"""

import itertools
import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from multiprocessing.pool import ThreadPool
from typing import Any

import numpy as np
from tqdm import tqdm

from ascend_spec.options import KEY
from ascend_spec.policy.schedule import AUTO, Shape
from ascend_spec.policy.traffic import TIMED_METRICS
from ascend_spec.tools import ToolError
from ascend_spec.tools.acceptance.measure import skipped_note
from ascend_spec.tools.acceptance.prompts import Prompt
from ascend_spec.tools.acceptance.render import unmeasured_note
from ascend_spec.tools.acceptance.server import ServerSource
from ascend_spec.tools.client import Client
from ascend_spec.tools.tune.advice import TUNED_SPECULATION, Advice, schedule_of, without
from ascend_spec.tools.tune.results import Results, Setting, Step

_READINGS = 24  # Of the counters, at each concurrency. The latter half shows what was settled on.
_FEWEST_STEPS = 200  # In that half, for each engine. "auto" needs about as many to settle.
_SETTLED = 0.5  # The share of those steps that a shape must have.
_AS_SERVED = "as served"


@dataclass
class _Load:
    steps: Counter[Shape] = field(default_factory=Counter)
    engines: set[str] = field(default_factory=set)
    requests: float = 0  # Summed over the steps.


class LiveTuning:
    """Adds to `results` as it goes, so an interrupted run keeps finished work."""

    def __init__(self, client: Client, prompts: Sequence[Prompt], results: Results) -> None:
        self._source, self._prompts, self._results = ServerSource(client), prompts, results
        self._loads: dict[int, _Load] = {}
        snapshot = self._source.snapshot()
        if lacking := snapshot.lacking_the_plugin:
            raise ToolError(f"the plugin is off in {' and '.join(lacking)}. See `doctor --url`.")
        setups = [state.setup for state in snapshot.plugins.values()]
        if not setups or any(setup.get("schedule") != AUTO for setup in setups):
            raise ToolError(
                f'{client.address} does not show the option "draft_len_schedule": "auto". Start '
                "it with that, and the largest K to try. Behind a proxy, name only decode nodes."
            )
        self._method, self._most = setups[0]["method"], len(snapshot.total.per_position)
        results.settings = snapshot.settings | results.settings

    def run(self, concurrencies: Sequence[int], seconds: float) -> None:
        with tqdm(total=len(concurrencies) * _READINGS, desc="tuning", unit="reading") as progress:
            for concurrency in concurrencies:
                for _ in self._drive(concurrency, seconds / len(concurrencies)):
                    progress.update()
        self._results.complete = True

    def _drive(self, concurrency: int, seconds: float) -> Iterator[None]:
        end, prompts = time.monotonic() + seconds, itertools.cycle(self._prompts)
        too_long: dict[str, Prompt] = {}

        def keep_asking(_: int) -> None:
            while time.monotonic() < end:
                if (reply := self._source.chat(prompt := next(prompts))).is_too_long:
                    too_long[prompt.name] = prompt
                    if all(each.name in too_long for each in self._prompts):
                        raise ToolError(skipped_note(self._prompts))
                elif reply.tokens:
                    self._results.prompts[concurrency].add(prompt.name)

        turns = self._results.turns[concurrency] = defaultdict(list)
        load, before = _Load(), self._timed()
        with ThreadPool(concurrency) as pool:
            clients = [pool.apply_async(keep_asking, [place]) for place in range(concurrency)]
            try:
                for left in reversed(range(_READINGS)):
                    time.sleep(max(end - left * seconds / _READINGS - time.monotonic(), 0))
                    for client in (client for client in clients if client.ready()):
                        client.get()  # It raises what the request has raised.
                    now = self._timed()
                    for (engine, shape), sums in now.items():
                        steps, *others = (sums - before.get((engine, shape), 0)).tolist()
                        if steps > 0 and min(others) > 0:  # A restart makes them negative.
                            setting = Setting(shape.length, _AS_SERVED, shape.lookups)
                            turns[setting].append([Step(*(each / steps for each in others))])
                            if left < _READINGS // 2:
                                load.steps[shape] += int(steps)
                                load.requests += others[0]
                                load.engines.add(engine)
                    before = now
                    yield
            finally:
                end = 0
            for client in clients:  # The next load must not meet this one's requests.
                client.get()
        self._loads[concurrency] = load
        self._results.tried = sorted({*self._results.tried, *turns})
        steps = load.steps.total() / max(len(load.engines), 1)
        needed = 1.2 * _FEWEST_STEPS / max(steps, 1) * seconds
        self._results.seconds_needed = max(self._results.seconds_needed, needed)
        if too_long and (note := skipped_note([*too_long.values()])) not in self._results.notes:
            self._results.notes.append(note)

    def _timed(self) -> dict[tuple[str, Shape], np.ndarray]:
        return {
            (engine, Shape.parse(shape)): np.array(
                [state.timed.get((shape, m), 0) for m in TIMED_METRICS]
            )
            for engine, state in self._source.snapshot().plugins.items()
            for shape, _ in state.timed
        }

    def advise(self, speculative: dict[str, Any], additional: dict[str, Any]) -> Advice:
        advice, shapes = Advice(), dict[int, Shape]()
        for concurrency, load in self._loads.items():
            steps, engines, where = (
                load.steps.total(),
                len(load.engines),
                f"At concurrency {concurrency}",
            )
            if steps < _FEWEST_STEPS * max(engines, 1):
                needed = math.ceil(self._results.seconds_needed * len(self._loads))
                advice.reasons.append(f"{where}, too few steps were timed. Try --seconds {needed}.")
                continue
            ((shape, count),) = load.steps.most_common(1)
            # A schedule goes by the requests in one engine.
            batch_size = max(math.ceil(concurrency / engines), round(load.requests / steps))
            shapes[batch_size] = shape
            advice.reasons.append(
                f'{where}, which is a batch of {batch_size} in an engine, "auto" ran K={shape} in '
                f"{count / steps:.0%} of the last {steps:,} steps."
                + (
                    ""
                    if count > _SETTLED * steps
                    else " It kept changing, so it may beat any one K."
                )
            )
        if shapes:
            self._recommend(advice, dict(sorted(shapes.items())), speculative, additional)
        return advice

    def _recommend(
        self,
        advice: Advice,
        shapes: dict[int, Shape],
        speculative: dict[str, Any],
        additional: dict[str, Any],
    ) -> None:
        lengths = {size: shape.length for size, shape in shapes.items()}
        if not (longest := max(lengths.values())):
            advice.reasons.append("No length is faster than K=0: serve without speculation.")
            return
        # A server has one number of passes, and all drafts past it are looked up.
        passes = max(shape.passes for shape in shapes.values())
        if any(shape.passes != min(shape.length, passes) for shape in shapes.values()):
            advice.reasons.append('No one schedule has all of these shapes, so "auto" is faster.')
        options = without(additional.get(KEY), ("draft_len_schedule", "lookup_drafts"))
        if longest > passes:
            options["lookup_drafts"] = longest - passes
        if len(set(lengths.values())) > 1:
            options["draft_len_schedule"] = schedule_of(lengths)
            advice.reasons += [unmeasured_note(max(lengths))] * bool(lengths[max(lengths)])
        else:
            advice.reasons.append(
                f"One K serves each batch up to {max(lengths)}, with no schedule."
            )
        if longest == self._most:
            advice.reasons.append(f"No K above {longest} was measured. It may be faster still.")
        if not speculative:
            advice.reasons.append("Keep the other keys that your two configs have.")
        advice.reasons.append("Only `ascend-spec qualify` compares this with no speculation.")
        own = without(speculative or {"method": self._method}, TUNED_SPECULATION[1:])
        advice.recommend(own | {"num_speculative_tokens": longest}, additional, options)

    @property
    def has_enough(self) -> bool:
        loads = self._loads.values()
        return any(
            load.steps.total() >= _FEWEST_STEPS * max(len(load.engines), 1) for load in loads
        )
