"""Keeps a second version of a drafter's graphs, for steps that need less of it.

A graph freezes its path. With one version, greedy traffic would pay for a draw at every step, and
a step without drafts for the LM head.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from vllm.config import VllmConfig

from ascend_spec.hosts.planning.common import ranks_draft_in_step

Place = tuple[dict[Any, Any], Any]  # One of the host's tables, and a key of it.

# Each graph takes streams of the device, and piecewise graphs leave few of those.
_MOST_BESIDE_PIECEWISE = 16


def sizes_with_a_second_graph(sizes: Iterable[int], vllm_config: VllmConfig) -> list[int]:
    """Returns those of a drafter's captured sizes that get one."""
    # A MoE model's data-parallel ranks replay collectives together, and so need the same graph.
    if ranks_draft_in_step(vllm_config) or vllm_config.lora_config:
        return []
    has_piecewise = vllm_config.compilation_config.cudagraph_mode.has_piecewise_cudagraphs()
    return sorted(set(sizes))[: _MOST_BESIDE_PIECEWISE if has_piecewise else None]


class SecondGraphs:
    """Swaps the two versions in the host's own tables."""

    def __init__(self) -> None:
        self._aside: list[tuple[Place, Any]] = []
        self._is_second = False

    @contextmanager
    def capturing(self, places: list[Place]) -> Iterator[None]:
        """Takes what the block puts in these places as their second version."""
        assert not self._is_second
        first = [(place, place[0][place[1]]) for place in places]
        try:
            yield
        finally:
            self._aside += _exchanged(first)

    def use(self, second: bool) -> None:
        if second != self._is_second:
            self._is_second, self._aside = second, _exchanged(self._aside)

    def clear(self) -> None:
        """Leaves the first version in the tables, and frees the second."""
        self.use(False)
        self._aside = []


def _exchanged(values: list[tuple[Place, Any]]) -> list[tuple[Place, Any]]:
    """Puts the values in their places, and returns those that were there."""
    before = [(place, place[0].get(place[1])) for place, _ in values]
    for (table, key), value in values:
        table[key] = value
    return before
