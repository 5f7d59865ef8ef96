import pytest

from ascend_spec import emulator
from ascend_spec.tools.cli.common import has_npu
from tests.support import features
from tests.support.oracle import Oracle

PRESENT = {"emulated": emulator.is_active(), "npu": has_npu() and not emulator.is_active()}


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
    if not any(mark.args[0] for mark in item.iter_markers("skipif")):
        features.MARKED |= features.marked_on(item)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    result = yield
    assert not features.marked_on(item) - features.STARTED, "no engine had these marked features"
    return result


@pytest.fixture(scope="session")
def oracle():
    oracle = Oracle()
    yield oracle
    oracle.close()
