"""Keeps further versions of a drafter's graphs, for steps that need less of it.

A graph freezes its path. With one version, greedy traffic would pay for a draw at every step, a
step without drafts for the LM head, and a step that looks drafts up for the passes that it saves.
"""

from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from vllm.config import VllmConfig

from ascend_spec.hosts.planning.common import ranks_draft_in_step
from ascend_spec.hosts.worker.state import SpecState
from ascend_spec.hosts.worker.votes import all_have_a_draft_sampler

Place = tuple[dict[Any, Any], Any]  # One of the host's tables, and a key of it.

# Each graph takes streams of the device, and piecewise graphs leave few of those.
_MOST_BESIDE_PIECEWISE = 16
_MOST_WITH_FEWER_PASSES = 64

ARGMAX = "argmax"  # The name of the version that has all passes, and no draw.


def sizes_with_a_second_graph(sizes: Iterable[int], vllm_config: VllmConfig) -> list[int]:
    """Returns those of a drafter's captured sizes that get one."""
    if vllm_config.lora_config:
        return []
    has_piecewise = vllm_config.compilation_config.cudagraph_mode.has_piecewise_cudagraphs()
    return sorted(set(sizes))[: _MOST_BESIDE_PIECEWISE if has_piecewise else None]


def may_capture_without_the_draw(state: SpecState, vllm_config: VllmConfig) -> bool:
    """Returns whether there is to be such a version, and from then on lets the ranks vote on it.

    A MoE model's data-parallel ranks replay collectives together, and so need the same version.
    """
    if not ranks_draft_in_step(vllm_config):
        return state.draft_sampler is not None
    state.let_ranks_vote_on_draws(all_have_a_draft_sampler())
    return state.ranks_vote_on_draws


def num_sizes_with_fewer_passes(num_versions: int, vllm_config: VllmConfig) -> int:
    """Returns for how many of the smallest batches each of so many versions is captured."""
    has_piecewise = vllm_config.compilation_config.cudagraph_mode.has_piecewise_cudagraphs()
    most = _MOST_BESIDE_PIECEWISE if has_piecewise else _MOST_WITH_FEWER_PASSES
    return 0 if vllm_config.lora_config else most // max(num_versions, 1)


def version_for(passes: int, is_argmax: bool) -> Hashable:
    return passes, is_argmax


class SecondGraphs:
    """Swaps named versions in and out of the host's own tables."""

    def __init__(self) -> None:
        self._aside: dict[Hashable, list[tuple[Place, Any]]] = {}
        self._in_use: list[Hashable] = []

    @contextmanager
    def capturing(self, name: Hashable, places: list[Place]) -> Iterator[None]:
        """Adds to a version what the block puts in these places."""
        assert not self._in_use
        first = [(place, place[0][place[1]]) for place in places]
        try:
            yield
        finally:
            self._aside.setdefault(name, []).extend(_exchanged(first))

    def has(self, name: Hashable, key: object) -> bool:
        return any(place[1] == key for place, _ in self._aside.get(name, ()))

    def use_for(self, passes: int, is_argmax: bool, *others: Hashable) -> None:
        """Puts in each place the version that does the least, of those that do enough."""
        with_a_draw, without = version_for(passes, False), version_for(passes, True)
        self.use(*([ARGMAX, with_a_draw, without] if is_argmax else [with_a_draw]), *others)

    def use(self, *names: Hashable) -> None:
        """Lays these versions over the host's, in order. It skips those that were not captured."""
        if (wanted := [name for name in names if name in self._aside]) != self._in_use:
            for name in (*reversed(self._in_use), *wanted):
                self._aside[name] = _exchanged(self._aside[name])
            self._in_use = wanted

    def free(self, *names: Hashable) -> None:
        """Leaves the host's version in the tables, and frees these, or with no name all others."""
        self.use()
        for name in names or [*self._aside]:
            self._aside.pop(name, None)


def _exchanged(values: list[tuple[Place, Any]]) -> list[tuple[Place, Any]]:
    """Puts the values in their places, and returns those that were there."""
    before = [(place, place[0].get(place[1])) for place, _ in values]
    for (table, key), value in values:
        table[key] = value
    return before
