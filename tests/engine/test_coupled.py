"""Under `coupled`, speculation changes no seeded completion."""

import pytest

from tests.checkpoints import LETTERS
from tests.support.engine import Engine, speculating
from tests.support.host import IS_V1, extended_on_v2, on_v1

COUNT = 64 if IS_V1 else 4
PROMPTS = [LETTERS[seed % 16 :] + "ab" for seed in range(COUNT)]
PARAMS = [
    {
        "seed": seed,
        **[{}, {"temperature": 0.7, "top_p": 0.9}, {"top_k": 5}, {"min_p": 0.1}][seed % 4],
    }
    for seed in range(COUNT)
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
        pytest.param("ngram", {}, 32, marks=extended_on_v2),
        ("draft_model", {"draft_sample_method": "probabilistic"}, 32),
        pytest.param(
            "eagle3",
            {"draft_sample_method": "probabilistic", "drafts": 5},
            7,
            marks=[on_v1, pytest.mark.extended],
        ),
    ],
)
def test_completions_ignore_the_drafter(without_speculation, method, settings, batch):
    assert len(set(map(tuple, without_speculation))) == COUNT
    speculated = completions(**speculating(method, **settings), max_num_seqs=batch)
    assert count_equal(speculated, without_speculation) >= COUNT - COUNT // 64


def test_a_seed_gives_the_same_tokens_on_every_host(without_speculation, oracle):
    expected = [oracle.coupled(PROMPTS[row], 32, **PARAMS[row]) for row in range(4)]
    assert without_speculation[:4] == expected


@on_v1
@pytest.mark.extended
def test_standard_verification_makes_no_such_promise():
    sampled = speculating("eagle3", draft_sample_method="probabilistic")
    assert count_equal(completions("standard"), completions("standard", **sampled)) < 32
