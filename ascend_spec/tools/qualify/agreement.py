"""Compares greedy replies with those of no speculation.

In bf16 a batch of another shape can flip a near-tie, after which two replies have nothing in
common. So only a reply's first difference counts, and the stock host shows how many are normal.
"""

from dataclasses import dataclass, field

from ascend_spec.tools.qualify.results import Run

# A token this far below the likeliest, in logprob, is no near-tie. Noisy kernels raise the limit.
_WRONG_BY, _TIMES_THE_STOCK_HOSTS = 1.0, 3.0
_FALSE_ALARM_RATE = 0.005


@dataclass
class Agreement:
    replies: int = 0
    tokens: int = 0  # Up to and including each reply's first difference.
    gaps: list[float] = field(default_factory=list)  # The logprob that each difference gave up.

    @classmethod
    def of(cls, run: Run, plain: Run) -> "Agreement":
        found = cls()
        for place in run.greedy.keys() & plain.greedy.keys():
            ours, (expected, tops) = run.greedy[place].token_ids, plain.greedy[place]
            found.replies += 1
            for token, wanted, top in zip(ours, expected, tops, strict=False):
                found.tokens += 1
                if token != wanted:  # A token outside the list is at least as far as its last.
                    found.gaps.append(max(top.values()) - top.get(token, min(top.values())))
                    break
        return found

    def fault_beside(self, stock: "Agreement") -> str | None:
        """Returns what is wrong with these differences, if the stock host's do not explain them."""
        limit = max(_WRONG_BY, _TIMES_THE_STOCK_HOSTS * max(stock.gaps, default=0))
        if wrong := [gap for gap in self.gaps if gap > limit]:
            return (
                f"{len(wrong)} of {self.replies} greedy replies have a wrong token, up to "
                f"{max(wrong):.1f} below the likeliest in logprob"
            )
        if stock.tokens and self._chance_beside(stock) < _FALSE_ALARM_RATE:
            return (
                f"{len(self.gaps)} of {self.replies} greedy replies differ from those without "
                f"speculation, and only {len(stock.gaps)} of the stock host's"
            )
        return None

    def _chance_beside(self, stock: "Agreement") -> float:
        """Returns the chance of so large a share of all differences, if both have one rate."""
        from scipy import stats

        total, share = len(self.gaps + stock.gaps), self.tokens / (self.tokens + stock.tokens)
        return float(stats.binom.sf(len(self.gaps) - 1, total, share))
