"""Each of vLLM's grammar back ends gives the replies of no speculation."""

import re

import pytest

from tests.support.engine import Engine, speculating, with_grammar_backend

pytestmark = pytest.mark.extended
# The second can go on after a match, and the third cannot start with what the model would say.
PATTERNS = ["[a-p]{3}", "[a-p]{2}[a-j]{0,9}", "[XY]{2}[a-p]{7}"]
PARAMS = [
    {"regex": regex, **how} for regex in PATTERNS for how in ({"temperature": 0}, {"seed": 3})
]


def replies(backend, folder, **args):
    with Engine(**with_grammar_backend(backend, folder), **args) as engine:
        outputs = engine.generate(["abc"] * len(PARAMS), PARAMS)
    return [(output.text, output.finish_reason) for output in outputs]


@pytest.mark.parametrize("backend", ["outlines", "guidance"])
def test_a_reply_ends_where_its_grammar_does(backend, tmp_path):
    expected = replies("xgrammar", tmp_path, options={"verification": "coupled"})
    for (text, reason), params in zip(expected, PARAMS, strict=True):
        assert re.fullmatch(params["regex"], text)
        assert reason == "stop"
    for asynchronous in (True, False):
        args = speculating("eagle3") | {"async_scheduling": asynchronous}
        assert replies(backend, tmp_path, **args) == expected
