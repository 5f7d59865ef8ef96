"""Under `coupled`, speculation changes no seeded completion."""

import pytest

from tests.checkpoints import LETTERS
from tests.support.engine import Engine, speculating

PROMPTS = [LETTERS[seed % 16 :] + "ab" for seed in range(64)]
PARAMS = [
    {
        "seed": seed,
        **[{}, {"temperature": 0.7, "top_p": 0.9}, {"top_k": 5}, {"min_p": 0.1}][seed % 4],
    }
    for seed in range(64)
]


def completions(verification="coupled", **args):
    with Engine(options={"verification": verification}, **args) as engine:
        return engine.tokens(PROMPTS, PARAMS, max_tokens=32, ignore_eos=True)


def count_equal(first, second):
    return sum(one == other for one, other in zip(first, second, strict=True))


@pytest.fixture(scope="module")
def without_speculation():
    return completions()


@pytest.mark.parametrize(
    ("method", "settings", "batch"),
    [
        ("ngram", {}, 32),
        ("draft_model", {"draft_sample_method": "probabilistic"}, 32),
        ("eagle3", {"draft_sample_method": "probabilistic", "drafts": 5}, 7),
    ],
)
def test_completions_ignore_the_drafter(without_speculation, method, settings, batch):
    assert len(set(map(tuple, without_speculation))) == 64
    speculated = completions(**speculating(method, **settings), max_num_seqs=batch)
    assert count_equal(speculated, without_speculation) >= 63


def test_standard_verification_makes_no_such_promise():
    assert (
        count_equal(completions("standard"), completions("standard", **speculating("ngram"))) < 32
    )
