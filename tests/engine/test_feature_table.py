import pytest

from ascend_spec.hosts.planning.features import run_on_this_release
from tests.support import features


@pytest.mark.extended
def test_doctor_claims_only_what_this_run_of_the_suite_covers(request):
    if request.config.args_source != pytest.Config.ArgsSource.TESTPATHS:
        pytest.skip("needs the whole suite")
    selected = request.session.items
    run = [item for item in selected if not any(m.args[0] for m in item.iter_markers("skipif"))]
    assert not run_on_this_release().difference(*map(features.marked_on, run))
