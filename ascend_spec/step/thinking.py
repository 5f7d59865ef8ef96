"""Ends a request's thinking once it has used up its budget of tokens."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass
class ThinkingBudget:
    """Counts one request's thinking tokens, from the last `start` that no `end` has followed."""

    max_tokens: int
    start: list[int]
    end: list[int]

    def __post_init__(self) -> None:
        self._num_read = 0  # Of the prompt and the output.
        self._recent: list[int] = []
        self._used: int | None = None  # None outside thinking.

    def read(self, prompt: Sequence[int], output: Sequence[int]) -> None:
        """Catches up with the request's tokens so far. Only those that are new cost time."""
        unread = [*prompt[self._num_read :], *output[max(self._num_read - len(prompt), 0) :]]
        self._num_read += len(unread)
        for token in unread:
            self._recent, self._used = self._after(self._recent, self._used, token)

    def may_run_out_within(self, num_drafts: int) -> bool:
        return (self._used or 0) + num_drafts >= self.max_tokens

    def forced_tokens(self, drafts: Sequence[int]) -> dict[int, int]:
        """Returns the tokens that must come next, by the number of drafts that precede each."""
        states = [(self._recent, self._used)]
        for token in drafts:
            states.append(self._after(*states[-1], token))
        return {
            step: self._next_of_the_end(recent)
            for step, (recent, used) in enumerate(states)
            if used is not None and used >= self.max_tokens
        }

    def _after(
        self, recent: list[int], used: int | None, token: int
    ) -> tuple[list[int], int | None]:
        recent = [*recent, token][-max(len(self.start), len(self.end)) :]
        if recent[-len(self.end) :] == self.end:
            return recent, None
        if recent[-len(self.start) :] == self.start:
            return recent, 0
        return recent, None if used is None else used + 1

    def _next_of_the_end(self, recent: list[int]) -> int:
        begun = (n for n in range(1, len(self.end)) if recent[-n:] == self.end[:n])
        return self.end[max(begun, default=0)]
