import doctest

import pytest
import torch

from ascend_spec.sampling import batch, drafting, sequence_parallel, verification


@pytest.mark.parametrize("module", [batch, drafting, sequence_parallel, verification])
def test_the_docstrings_examples_hold(module):
    result = doctest.testmod(module, extraglobs={"torch": torch})
    assert result.attempted
    assert not result.failed
