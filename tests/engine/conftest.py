import pytest

from ascend_spec import emulator
from ascend_spec.tools.cli.device import has_npu
from tests.support import features
from tests.support.host import ONLY_WITH
from tests.support.oracle import Oracle

PRESENT = {"emulated": emulator.is_active(), "npu": has_npu() and not emulator.is_active()}
BY_FIXTURE = {}  # The features of the engines that each has started.


@pytest.fixture(
    scope="session",
    autouse=True,
    params=[
        pytest.param("emulated", marks=pytest.mark.engine),
        pytest.param("npu", marks=[pytest.mark.engine, pytest.mark.npu]),
    ],
)
def device(request):
    if not PRESENT[request.param]:
        pytest.skip("needs an NPU" if request.param == "npu" else "needs `ascend-spec emulate`")


def pytest_itemcollected(item):
    if any(mark.kwargs["reason"].startswith(ONLY_WITH) for mark in item.iter_markers("skipif")):
        item.add_marker("by_release")


@pytest.hookimpl(wrapper=True)
def pytest_fixture_setup(fixturedef):
    features.take_started()
    result = yield
    BY_FIXTURE[fixturedef.argname] = features.take_started()
    return result


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """A test's features must be those of its own engines, or of its fixtures'."""
    features.take_started()
    result = yield
    started = features.take_started().union(*(BY_FIXTURE.get(n, ()) for n in item.fixturenames))
    assert not features.marked_on(item) - started, "no engine had these marked features"
    return result


@pytest.fixture(scope="session")
def oracle():
    oracle = Oracle()
    yield oracle
    oracle.close()
