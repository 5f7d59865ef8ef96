"""Short runs of the two seeded property tests. `tests/long_runs` has the long ones."""

from collections import Counter

import pytest

from tests.long_runs import disturbed_traffic, odd_requests
from tests.support.host import IS_V1


@pytest.mark.parametrize("method", ["eagle3", pytest.param("ngram", marks=pytest.mark.extended)])
def test_odd_requests_harm_no_other(method):
    cases = 250 if IS_V1 else 25
    with odd_requests.start(method) as engine:
        endings = odd_requests.throw(engine, cases)
    assert endings.total() == cases
    assert endings["length"] > cases / 3
    assert endings["refused"] > cases / 10


@pytest.mark.parametrize(
    ("engines", "rounds"),
    [
        pytest.param([3], 4 if IS_V1 else 3, id="one engine"),
        pytest.param([0, 2, 4, 5, 8, 10], 4 if IS_V1 else 1, id="more", marks=pytest.mark.extended),
    ],
)
def test_speculation_changes_no_reply(tmp_path, engines, rounds):
    seen = sum((disturbed_traffic.compare(tmp_path, seed, rounds) for seed in engines), Counter())
    assert seen.keys() >= {"length", "stop", "at the limit", "accepted drafts"}
