"""`ascend-spec doctor` names each mismatch with its remedy."""

import json
import shutil

import pytest

from ascend_spec.tools.doctor.installation import check_activation
from ascend_spec.tools.doctor.pairing import check_pairing
from tests.checkpoints import checkpoint

pytestmark = pytest.mark.slow


def problems(findings):
    return {finding.topic: finding.detail for finding in findings if finding.outcome == "problem"}


def edited(tmp_path, name, file, edit):
    folder = shutil.copytree(checkpoint(name), tmp_path / name)
    content = json.loads((folder / file).read_text())
    edit(content)
    (folder / file).write_text(json.dumps(content))
    return {"method": name, "model": str(folder)}


@pytest.mark.parametrize("method", ["draft_model", "eagle", "eagle3"])
def test_a_fitting_drafter(method):
    findings = list(
        check_pairing(checkpoint("target"), {"method": method, "model": checkpoint(method)})
    )
    assert {finding.outcome for finding in findings} == {"ok"}


@pytest.mark.parametrize(
    ("name", "file", "edit", "topic"),
    [
        (
            "draft_model",
            "config.json",
            lambda content: content.update(vocab_size=130),
            "vocabulary",
        ),
        ("eagle3", "config.json", lambda content: content.update(hidden_size=32), "hidden size"),
        (
            "draft_model",
            "tokenizer.json",
            lambda content: content["model"]["vocab"].update(a=98, b=97),
            "tokenizer",
        ),
    ],
)
def test_a_mismatch(tmp_path, name, file, edit, topic):
    found = problems(check_pairing(checkpoint("target"), edited(tmp_path, name, file, edit)))
    assert list(found) == [topic]
    assert "Use a" in found[topic]


def test_mtp_needs_its_layer():
    assert not problems(check_pairing(checkpoint("mtp"), {"method": "mtp"}))
    assert problems(check_pairing(checkpoint("target"), {"method": "mtp"}))


def test_an_allow_list_without_the_plugin_and_a_bad_option(monkeypatch):
    monkeypatch.setenv("VLLM_PLUGINS", "ascend")
    found = problems(check_activation({"ascend_spec": {"backend": "cuda"}}))
    assert "Add ascend_spec" in found["plugin"]
    assert "backend must be one of" in found["options"]


def test_a_drafter_with_fewer_positions_gets_a_warning(tmp_path):
    def shorten(content):
        content["max_position_embeddings"] = 32

    findings = check_pairing(
        checkpoint("target"), edited(tmp_path, "eagle3", "config.json", shorten)
    )
    (warning,) = (finding.detail for finding in findings if finding.outcome == "warning")
    assert "the drafter has 32 positions and the target 2,048" in warning
