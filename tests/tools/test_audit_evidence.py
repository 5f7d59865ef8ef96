"""The audit's test keeps its false-alarm rate, and has the power that it prints."""

import numpy as np
import pytest

from ascend_spec.tools.audit import chain
from ascend_spec.tools.audit.evidence import Evidence
from ascend_spec.tools.audit.findings import Findings
from ascend_spec.tools.audit.remote import RANKS, record
from tests.support.reference import distribution

ROWS = np.array(
    [
        [0.5, 0.2, 0.1, 0.1, 0.06, 0.04],
        [0.98, 0.01, 0.004, 0.003, 0.002, 0.001],
        [0.3, 0.3, 0.2, 0.1, 0.05, 0.05],
    ]
)


def audit(generator, tokens, shift=0.0):
    """The next distribution depends on the last token, as a model's does."""
    evidence, token, logprobs = Evidence(len(RANKS)), 0, np.log(ROWS).tolist()
    bounds = ROWS.cumsum(1).tolist()
    for u in generator.random(tokens).tolist():
        row = (token + 2 * (u * 1e6 % 1 < 0.5)) % 3
        token = next((index for index, bound in enumerate(bounds[row]) if u + shift < bound), 5)
        record(evidence, logprobs[row][token], logprobs[row][:5])
    return evidence


@pytest.mark.parametrize(("tokens", "runs"), [(20, 2000), (400, 1000)])
def test_false_alarms_stay_under_one_percent(tokens, runs):
    generator = np.random.default_rng(0)
    assert sum(audit(generator, tokens).biased for _ in range(runs)) <= runs // 100


def test_the_smallest_visible_bias_is_mostly_seen_and_a_quarter_of_it_is_not():
    generator = np.random.default_rng(1)
    smallest = audit(generator, 2000).smallest_visible_bias(RANKS[0])
    assert 0.02 < smallest < 0.07
    assert sum(audit(generator, 2000, smallest).biased for _ in range(20)) >= 16
    assert sum(audit(generator, 2000, smallest / 4).biased for _ in range(20)) < 10


def test_one_impossible_token_is_bias():
    evidence = Evidence(100)
    evidence.events["masked"].record(0.0, False)
    assert not evidence.biased
    evidence.events["masked"].record(0.0, True)
    assert evidence.biased


@pytest.mark.parametrize("params", [{}, {"temperature": 0.7, "top_k": 2}, {"top_p": 0.7}])
def test_the_chains_distributions_follow_the_definition(params):
    expected = [distribution(row, **params).tolist() for row in chain.TARGET]
    np.testing.assert_allclose(chain.distributions(**params), expected)


@pytest.mark.parametrize(("visible", "verdict"), [(0.14, "inconclusive"), (0.04, "unbiased")])
def test_a_weak_audit_is_not_called_unbiased(visible, verdict):
    findings = Findings("", smallest_visible_bias=visible, complete=True)
    assert findings.verdict == verdict
    assert ("about 8 times the tokens" in findings.render()) == (verdict == "inconclusive")
