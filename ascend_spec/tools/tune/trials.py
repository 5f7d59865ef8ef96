"""Lets the settings take turns of a few steps, on the same running requests.

So each sees the same text and the same machine, and none pays for a prefill of its own.
"""

import itertools
import math
import random
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from tqdm import tqdm

from ascend_spec.tools import ToolError
from ascend_spec.tools.acceptance.measure import skipped_note
from ascend_spec.tools.acceptance.prompts import Prompt
from ascend_spec.tools.tune.results import FEWEST_TURNS, Results, Setting, Step, Turn

_STEPS_PER_TURN, _ALLOWANCE_FOR_PREFILLS = 4, 1.5
_FULL_ENOUGH = 0.75  # Of the concurrency. Below it, the requests give way to new ones.


class Engine(Protocol):
    steps_to_take_hold: int

    def force(self, setting: Setting) -> None: ...
    def submit(self, prompt: Prompt) -> str | None: ...
    def step(self) -> list[tuple[str, int, bool]]: ...
    def abort(self, request_ids: list[str]) -> None: ...


class Trials:
    """Runs trials and adds to `results` as it goes, so an interrupted run keeps finished work."""

    def __init__(
        self,
        engine: Engine,
        prompts: Sequence[Prompt],
        results: Results,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self._engine, self._results, self._clock = engine, results, clock
        self._prompts = deque(prompts)
        self._too_long: list[Prompt] = []
        self._running: dict[str, int] = {}  # Each request's tokens so far.
        self._draw = random.Random(0)

    def run(self, concurrencies: Sequence[int], seconds: float) -> None:
        start, bar = self._clock(), "{desc}: {percentage:3.0f}%|{bar}| {elapsed}"
        # A larger batch has slower steps, and gets more of the time.
        ends = list(itertools.accumulate(3 + math.log2(size) for size in concurrencies))
        try:
            with tqdm(total=seconds, desc="tuning", bar_format=bar) as progress:
                for concurrency, end in zip(concurrencies, ends, strict=True):
                    began, steps = self._clock(), 0
                    for _ in self._steps_at(concurrency):
                        spent, steps = self._clock() - start, steps + 1
                        progress.update(min(spent, seconds) - progress.n)
                        if spent >= seconds * end / ends[-1]:
                            break
                    share = (3 + math.log2(concurrency)) / ends[-1]
                    self._note_the_need((self._clock() - began) / steps / share)
                    self._stop_the_requests()
        finally:
            if self._too_long:
                self._results.notes.append(skipped_note(self._too_long))
        self._results.complete = True

    def _note_the_need(self, seconds_for_each_step: float) -> None:
        """Works out the shortest run in which this concurrency gets a whole table."""
        steps_per_turn = _STEPS_PER_TURN + self._engine.steps_to_take_hold
        steps = FEWEST_TURNS * len(self._results.tried) * steps_per_turn
        needed = _ALLOWANCE_FOR_PREFILLS * steps * seconds_for_each_step
        self._results.seconds_needed = max(self._results.seconds_needed, needed)

    def _steps_at(self, concurrency: int) -> Iterator[None]:
        turns = self._results.turns[concurrency] = defaultdict(list)
        while True:
            for setting in self._contenders(concurrency):
                self._engine.force(setting)
                turn: Turn = []
                to_skip = self._engine.steps_to_take_hold
                while len(turn) < _STEPS_PER_TURN:
                    if len(self._running) < _FULL_ENOUGH * concurrency:
                        yield from self._start_new_requests(concurrency, setting)
                        to_skip = 1  # Its time holds the drafter's prefill.
                        continue
                    step, to_skip = self._step(), to_skip - 1
                    if step is not None and to_skip < 0:
                        turn.append(step)
                    yield
                turns[setting].append(turn)

    def _contenders(self, concurrency: int) -> list[Setting]:
        """Returns one round's settings, shuffled: those that may yet be the fastest, and K=0."""
        rows = self._results.ranked(concurrency)
        beaten = {
            row.setting
            for row in rows
            if row.turns > FEWEST_TURNS and row.setting.length and rows[0].surely_beats(row)
        }
        contenders = [setting for setting in self._results.tried if setting not in beaten]
        return self._draw.sample(contenders, len(contenders))

    def _start_new_requests(self, concurrency: int, setting: Setting) -> Iterator[None]:
        """Starts new requests all at once, and steps until each has its first token."""
        self._stop_the_requests()
        start = self._clock()
        while len(self._running) < concurrency:
            if not self._prompts:
                raise ToolError(skipped_note(self._too_long))
            if (request_id := self._engine.submit(prompt := self._prompts.popleft())) is None:
                self._too_long.append(prompt)
            else:
                self._running[request_id] = 0
                self._prompts.append(prompt)
                self._results.prompts[concurrency].add(prompt.name)
        waits = []
        while waiting := {name for name, tokens in self._running.items() if not tokens}:
            self._step()
            started = sum(self._running.get(name) != 0 for name in waiting)
            waits += [self._clock() - start] * started
            yield
        self._results.waits[concurrency, setting.length].append(sum(waits) / len(waits))

    def _step(self) -> Step | None:
        """Times one step. Returns None if a prefill slowed it, or a reply's end cut it short."""
        start, progress = self._clock(), self._engine.step()
        seconds, before = self._clock() - start, dict(self._running)
        for request_id, tokens, finished in progress:
            self._running[request_id] = tokens
            if finished:
                del self._running[request_id]
        if not (len(progress) == len(before) == len(self._running) and all(before.values())):
            return None
        return Step(len(before), sum(self._running.values()) - sum(before.values()), seconds)

    def _stop_the_requests(self) -> None:
        self._engine.abort([*self._running])
        self._running.clear()
