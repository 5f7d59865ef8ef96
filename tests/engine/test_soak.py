"""The soak passes a sound server, and catches the faults that it is there for."""

import pytest

from tests.long_runs.soak import FEWEST_TO_SHOW_A_LEAK, poisoned_server, reference, soak
from tests.support.host import IS_V1, on_v1

pytestmark = pytest.mark.extended


def test_a_sound_server_passes(tmp_path):
    expected = reference("dense", 8 if IS_V1 else 2)
    with poisoned_server(tmp_path / "log") as server:
        soak(server, expected, FEWEST_TO_SHOW_A_LEAK if IS_V1 else 100)
        assert "failed: the target model's logits held NaN" in server.log_file.read_text()


@on_v1
@pytest.mark.parametrize(
    ("worker", "finding"),
    [("GreedyWorker", "a seeded reply differs"), ("LeakingWorker", "bytes leak")],
)
def test_a_faulty_server_is_caught(tmp_path, worker, finding):
    expected, flags = reference("dense", 8), ["--worker-cls", f"tests.support.workers.{worker}"]
    with (
        poisoned_server(tmp_path / "log", *flags) as server,
        pytest.raises(AssertionError, match=finding),
    ):
        soak(server, expected, FEWEST_TO_SHOW_A_LEAK)
