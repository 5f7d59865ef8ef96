"""Which adapter serves the installed versions."""

import pytest

from ascend_spec.hosts import releases
from ascend_spec.hosts.planning import features
from ascend_spec.hosts.releases import Releases
from ascend_spec.tools.doctor.installation import check_versions


@pytest.mark.parametrize(
    ("ascend", "vllm", "stated", "adapter"),
    [
        ("0.23.0.post1", "0.23.0+empty", "", "v1"),
        ("0.19.1rc2.dev900+g1234", "0.1.dev1+g5678", "0.35.0", "v2"),
        ("0.23.0", "0.1.dev1+g5678", "0.23.0", "v1"),
        ("0.19.1rc2.dev900+g1234", "0.1.dev1+g5678", "0.27.1", "v1"),
        ("0.30.0rc2", "0.30.0", "", "v1"),
        ("0.19.1rc2.dev900+g1234", "0.35.0", "", None),
        ("0.22.1rc1", "0.22.1", "", None),
        ("0.31.0rc1", "0.31.0", "", None),
        ("0.30.0rc2", "0.30.0", "0.23.0", None),
    ],
)
def test_a_build_from_source_is_known_by_the_hosts_variable(
    monkeypatch, ascend, vllm, stated, adapter
):
    monkeypatch.setattr(releases, "version", {"vllm-ascend": ascend, "vllm": vllm}.get)
    monkeypatch.setenv("VLLM_VERSION", stated)
    if adapter:
        outcome = "warning" if "dev" in ascend + vllm else "ok"
        assert (releases.adapter_name(), check_versions().outcome) == (adapter, outcome)
    else:
        assert "runs as the stock host" in check_versions().detail


def test_a_development_build_is_untried(monkeypatch):
    installed = {"vllm-ascend": "0.35.0rc1", "vllm": "0.35.1rc1.dev7+g12"}
    monkeypatch.setattr(releases, "version", installed.get)
    monkeypatch.setattr(features, "_features_of", lambda config: ["GQA"])
    untried = ["the development build vllm 0.35.1rc1.dev7+g12", "GQA"]
    assert features.tested_and_untried(None) == ([], untried)


@pytest.mark.parametrize(
    ("minor", "holding"),
    [(24, []), (25, [0, 1, 2]), (27, [1, 2]), (31, [1, 2]), (35, [1]), (36, [])],
)
def test_a_new_release_needs_one_row_to_join_the_open_ranges(monkeypatch, minor, holding):
    monkeypatch.setitem(releases.ADAPTERS, (0, 31), "v1")
    monkeypatch.setattr(releases, "host_series", lambda: (0, minor))
    ranges = [Releases(25, 26), Releases(25), Releases(25, runner="v1")]
    assert [index for index, found in enumerate(ranges) if found.holds()] == holding
