"""Speculative decoding of a Markov chain through the public functions, one request per trial."""

from dataclasses import dataclass, field

import torch

from ascend_spec import SamplingBatch, sample_draft, verify
from tests.support.reference import chain, distribution, fits

METHODS = ["standard", "block", "coupled"]
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def logs(*probabilities):
    return torch.tensor(probabilities).log()


def make_batch(size, *, method="standard", seeds=None, positions=7, hints=None, **params):
    def column(value, dtype):
        return torch.as_tensor(value, dtype=dtype).expand(size).clone()

    params.setdefault("temperature", 1.0)
    return SamplingBatch(
        seeds=column(torch.arange(size) if seeds is None else seeds, torch.int64),
        positions=column(positions, torch.int64),
        method=method,
        hints=hints,
        **{
            name: column(value, torch.int64 if name == "top_k" else torch.float32)
            for name, value in params.items()
        },
    )


def over_accepting(logits, drafts, batch, **kwargs):
    """A deliberately biased sampler: each draft looks 28% likelier to the target than it is."""
    logits = logits.float().clone()
    bonus = 0.25 * (drafts >= 0)[..., None]
    logits[:, :-1].scatter_add_(2, drafts.clamp(min=0)[..., None], bonus)
    return verify(logits, drafts, batch, **kwargs)


@dataclass
class Simulation:
    """`target` and `draft` hold logits for the next state: one row, or one row per state."""

    target: torch.Tensor
    draft: torch.Tensor
    method: str = "standard"
    sampled_drafts: bool = True
    depth: int = 3
    length: int = 4
    trials: int = 16_384
    params: dict = field(default_factory=dict)
    token_ids: tuple | None = None  # Where the states lie in a larger vocabulary.
    ragged: bool = False

    def __post_init__(self):
        states = self.target.shape[-1]
        self.target, self.draft = self.target.expand(states, -1), self.draft.expand(states, -1)
        self.ids = torch.tensor(self.token_ids or range(states))
        self.states = torch.full((int(self.ids.max()) + 1,), -1)
        self.states[self.ids] = torch.arange(states)

    def joint(self):
        rows = torch.stack([distribution(row, **self.params) for row in self.target])
        return chain(rows[0], rows, self.length)

    def run(self, verify=verify, sample_draft=sample_draft):
        target, draft = self._by_token(self.target), self._by_token(self.draft)
        history = torch.full((self.trials, self.length + self.depth + 1), int(self.ids[0]))
        counts = torch.zeros(self.trials, dtype=torch.int64)
        lengths = torch.Generator().manual_seed(0)
        while len(live := (counts < self.length).nonzero()[:, 0]):
            batch = make_batch(
                len(live), method=self.method, seeds=live, positions=counts[live], **self.params
            )
            tokens = [history[live, counts[live]]]
            for step in range(self.depth):
                logits = draft[tokens[-1]]
                sampled = self.sampled_drafts
                tokens.append(sample_draft(logits, batch, step) if sampled else logits.argmax(1))
            tokens = torch.stack(tokens, dim=1)
            drafts = tokens[:, 1:].clone()
            if self.ragged:
                kept = torch.randint(self.depth + 1, (len(live), 1), generator=lengths)
                drafts[torch.arange(self.depth) >= kept] = -1
            draft_logits = draft[tokens[:, :-1]] if self.sampled_drafts else None
            result = verify(target[tokens], drafts, batch, draft_logits=draft_logits)
            assert not result.failed.any()
            columns = counts[live, None] + 1 + torch.arange(self.depth + 1)
            history[live[:, None], columns] = result.token_ids
            counts[live] += result.num_accepted + 1
        return self.states[history[:, 1 : self.length + 1]]

    def assert_exact(self):
        assert fits(self.run(), self.joint())
        assert not fits(self.run(over_accepting), self.joint()), "this test cannot see bias"

    def _by_token(self, table):
        spread = table.new_full((len(self.states),) * 2, -torch.inf)
        spread[self.ids[:, None], self.ids] = table
        return spread
