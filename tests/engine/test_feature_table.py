import pytest

from ascend_spec.hosts.planning.features import run_on_this_release
from tests.support import features


def test_doctor_claims_only_what_a_test_runs(pytestconfig):
    if pytestconfig.args_source != pytest.Config.ArgsSource.TESTPATHS:
        pytest.skip("needs the whole suite collected")
    assert not run_on_this_release() - features.MARKED
