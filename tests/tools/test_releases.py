"""Which adapter serves the installed versions."""

import pytest

from ascend_spec.doctor.installation import check_versions
from ascend_spec.hosts import releases


@pytest.mark.parametrize(
    ("ascend", "vllm", "stated", "adapter"),
    [
        ("0.23.0.post1", "0.23.0+empty", "", "v1"),
        ("0.19.1rc2.dev900+g1234", "0.1.dev1+g5678", "0.35.0", "v2"),
        ("0.23.0", "0.1.dev1+g5678", "0.23.0", "v1"),
        ("0.19.1rc2.dev900+g1234", "0.35.0", "", None),
        ("0.30.0rc2", "0.30.0", "0.23.0", None),
    ],
)
def test_a_build_from_source_is_known_by_the_hosts_variable(
    monkeypatch, ascend, vllm, stated, adapter
):
    monkeypatch.setattr(releases, "version", {"vllm-ascend": ascend, "vllm": vllm}.get)
    monkeypatch.setenv("VLLM_VERSION", stated)
    if adapter:
        assert (releases.adapter_name(), check_versions().outcome) == (adapter, "ok")
        assert releases.takes_foreign_options() == (adapter == "v1")
    else:
        assert "runs as the stock host" in check_versions().detail
