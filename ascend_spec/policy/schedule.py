"""Decides how many tokens to draft at each batch size."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

_EXAMPLE = '{"4": 3, "16": 1}'
AUTO = "auto"
# Each costs graphs, and near lengths differ little in speed.
_AUTO_LENGTHS = (0, 1, 2, 3, 5, 7, 11)
_AUTO_PASSES, _FEWEST_AUTO_LOOKUPS = (1, 2, 3, 5), 2


class Shape(NamedTuple):
    """Says how many drafts a step makes. The drafter makes the first, and lookup the rest."""

    length: int
    passes: int

    @classmethod
    def parse(cls, text: str) -> "Shape":
        passes, _, lookups = text.partition("+")
        return cls(int(passes) + int(lookups or 0), int(passes))

    @property
    def lookups(self) -> int:
        return self.length - self.passes

    def __str__(self) -> str:
        return f"{self.passes}+{self.lookups}" if self.lookups else str(self.length)


def auto_lengths(num_spec_tokens: int) -> tuple[int, ...]:
    """Returns the draft lengths among which "auto" chooses."""
    return (*(length for length in _AUTO_LENGTHS if length < num_spec_tokens), num_spec_tokens)


def shapes_with_fewer_passes(num_spec_tokens: int, num_passes: int) -> tuple[Shape, ...]:
    """Returns what "auto" tries beside each length with all the passes that it may have."""
    return tuple(
        Shape(length, passes)
        for length in auto_lengths(num_spec_tokens)
        for passes in _AUTO_PASSES
        if passes < num_passes and length - passes >= _FEWEST_AUTO_LOOKUPS
    )


@dataclass(frozen=True)
class DraftLenSchedule:
    """Holds pairs of an inclusive upper batch size and K, rising. K is 0 above the last."""

    steps: tuple[tuple[int, int], ...]

    @classmethod
    def parse(cls, given: object) -> "DraftLenSchedule":
        if not isinstance(given, Mapping) or not given:
            raise ValueError(
                f'must map batch sizes to lengths, as in {_EXAMPLE}, or be "{AUTO}", got {given!r}'
            )
        steps: dict[int, int] = {}
        for key, length in given.items():
            size = int(key) if str(key).isascii() and str(key).isdigit() else 0
            if size < 1:
                raise ValueError(
                    f"takes batch sizes from 1 up as keys, as in {_EXAMPLE}, got {key!r}"
                )
            if size in steps:
                raise ValueError(f"names batch size {size} twice")
            if isinstance(length, bool) or not isinstance(length, int) or length < 0:
                raise ValueError(f"takes whole numbers from 0 up as lengths, got {length!r}")
            steps[size] = length
        return cls(tuple(sorted(steps.items())))

    @property
    def max_length(self) -> int:
        return max(length for _, length in self.steps)

    def draft_len(self, batch_size: int) -> int:
        return next((length for size, length in self.steps if batch_size <= size), 0)

    def ranges(self) -> list[tuple[int, int, int]]:
        """Returns the schedule as vLLM spells it: (first batch size, last batch size, K).

        vLLM carries the last K forward, so a range with 0 closes the list.
        """
        steps = [*self.steps, (self.steps[-1][0] + 1, 0)]
        firsts = [1, *(size + 1 for size, _ in self.steps)]
        return [(first, last, length) for first, (last, length) in zip(firsts, steps, strict=True)]
