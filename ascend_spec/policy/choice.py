"""Holds what the drafting policy chooses for a step."""

from typing import NamedTuple

from ascend_spec.policy.schedule import Shape


class Choice(NamedTuple):
    length: int
    sampled: bool
    lookups: int = 0  # So many of the last drafts are looked up.
    replaces: bool = False  # A long match takes the place of all drafts.

    @property
    def shape(self) -> Shape:
        return Shape(self.length, self.length - self.lookups)

    @property
    def kind(self) -> tuple[bool, bool]:
        return self.sampled, self.replaces

    def shaped(self, shape: Shape) -> "Choice":
        return self._replace(length=shape.length, lookups=shape.lookups)
