"""Which adapter serves the installed versions."""

import pytest

from ascend_spec.doctor.installation import check_versions
from ascend_spec.hosts import releases, traits
from ascend_spec.hosts.host_check import overrides_of
from ascend_spec.hosts.patching import only_where, override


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
        assert (releases.adapter_name(), check_versions().outcome) == (adapter, "ok")
    else:
        assert "runs as the stock host" in check_versions().detail


@pytest.mark.parametrize(
    ("stated", "applies"),
    [("0.24.0", False), ("0.25.1", True), ("0.26.0", True), ("0.27.1", False)],
)
def test_a_mixin_applies_to_the_releases_of_its_trait_alone(monkeypatch, stated, applies):
    monkeypatch.setattr(releases, "version", lambda distribution: "0.19.1rc2.dev900+g1234")
    monkeypatch.setenv("VLLM_VERSION", stated)

    @only_where(traits.Trait(25, 26))
    class Mend(dict):
        @override
        def get(self, key):
            return "mended"

    assert (Mend(key="stock").get("key"), [*overrides_of(Mend)]) == (
        ("mended", ["get"]) if applies else ("stock", [])
    )
