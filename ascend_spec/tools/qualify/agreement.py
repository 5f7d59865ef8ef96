"""Compares greedy replies with those of no speculation.

In bf16 a batch of another shape can flip a near-tie, after which two replies have nothing in
common. So only a reply's first difference counts, and the stock host shows how many are normal.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ascend_spec.tools.qualify.results import GreedyReply, Run

_WRONG_BY = 1.0  # A token this far below the likeliest, in logprob, is no near-tie.
_FALSE_ALARM_RATE = 0.005


class _Match(NamedTuple):
    """Describes one reply beside the expected one. A worse one is greater."""

    gave_nan: bool = False
    has_another_length: bool = False
    gaps: tuple[float, ...] = ()
    tokens: int = 0


@dataclass
class Agreement:
    replies: int = 0
    tokens: int = 0  # Up to and including each reply's first difference.
    gaps: list[float] = field(default_factory=list)  # The logprob that each difference gave up.
    other_lengths: int = 0  # Replies that have the same tokens, but end elsewhere.
    gave_nan: int = 0

    @classmethod
    def of(cls, runs: Sequence[Run], plain: Sequence[Run]) -> "Agreement":
        """Each prompt counts once, with its worst reply."""
        expected = {n: r for run in plain for n, r in run.greedy.items() if not r.gave_nan}
        found = cls()
        for name, wanted in expected.items():
            if matches := [_match(run.greedy[name], wanted) for run in runs if name in run.greedy]:
                worst = max(matches)
                found.replies += 1
                found.tokens += worst.tokens
                found.gaps += worst.gaps
                found.other_lengths += worst.has_another_length
                found.gave_nan += worst.gave_nan
        return found

    def faults(self) -> Iterator[str]:
        """Yields what is wrong whatever another server does."""
        of_all = f"of {self.replies} greedy replies"
        if wrong := [gap for gap in self.gaps if gap > _WRONG_BY]:
            yield (
                f"{len(wrong)} {of_all} have a wrong token, up to {max(wrong):.1f} below the "
                "likeliest in logprob"
            )
        if self.other_lengths:
            yield f"{self.other_lengths} {of_all} are cut short, or run on"
        if self.gave_nan:
            yield f"{self.gave_nan} {of_all} met NaN, which they do not without speculation"

    def faults_beside(self, stock: "Agreement") -> Iterator[str]:
        yield from self.faults()
        if stock.tokens and self._chance_beside(stock) < _FALSE_ALARM_RATE:
            yield (
                f"{len(self.gaps)} of {self.replies} greedy replies differ from those without "
                f"speculation, and only {len(stock.gaps)} of the stock host's"
            )

    def _chance_beside(self, stock: "Agreement") -> float:
        """Returns the chance of so large a share of all differences, if both have one rate."""
        from scipy import stats

        total, share = len(self.gaps + stock.gaps), self.tokens / (self.tokens + stock.tokens)
        return float(stats.binom.sf(len(self.gaps) - 1, total, share))


def _match(reply: GreedyReply, expected: GreedyReply) -> _Match:
    if reply.gave_nan:
        return _Match(gave_nan=True)
    places = zip(reply.tokens, expected.tokens, expected.top_logprobs, strict=False)
    for count, (token, wanted, top) in enumerate(places, start=1):
        if token != wanted:  # A token outside the list is at least as far as its last.
            gap = max(top.values()) - top.get(token, min(top.values()))
            return _Match(gaps=(gap,), tokens=count)
    lengths = len(reply.tokens), len(expected.tokens)
    return _Match(has_another_length=lengths[0] != lengths[1], tokens=min(lengths))
