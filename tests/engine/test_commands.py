"""The commands that start an engine or import the host, run as an operator runs them."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from ascend_spec import emulator
from ascend_spec.trial.workloads import CASES
from tests.checkpoints import ROOT, checkpoint
from tests.support.engine import speculating
from tests.support.host import IS_V1, on_v1

BLOCK_VERIFY = json.dumps({"rejection_sampler_config": {"enable_block_verify": True}})
emulated = pytest.mark.skipif(not emulator.is_active(), reason="concerns the emulator")


def command(*args, program=(sys.executable, "-m", "ascend_spec.tools.cli"), cwd=None, **env):
    done = subprocess.run(
        [*program, *args, "--json"],
        env={**os.environ, **env},
        cwd=cwd,
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.stdout, done.stderr[-4000:]
    return done.returncode, json.loads(done.stdout), done.stderr


def outcomes(report):
    return {check["name"]: check["outcome"] for check in report["checks"]}


@on_v1
@pytest.mark.extended
def test_audit_passes_the_plugin():
    sampled = json.dumps(
        {"method": "eagle3", "model": "unused", "draft_sample_method": "probabilistic"}
    )
    flags = ["--additional-config", json.dumps({"ascend_spec": {"lookup_drafts": 2}})]
    flags += ["--seconds", "4", "--sensitivity", "1"]  # What so short a run can see varies.
    code, report, _ = command("audit", "--speculative-config", sampled, *flags)
    assert "with 2 looked-up drafts" in report["subject"]
    assert (code, set(outcomes(report).values())) == (0, {"ok"})
    assert "SpecRejectionSampler" in report["subject"]
    assert report["emulated"] == emulator.is_active()


@pytest.mark.extended
def test_doctor_passes_this_installation():
    code, report, _ = command("doctor")
    found = {finding["topic"]: finding["outcome"] for finding in report["findings"]}
    assert (code, found["hooks"], found["back end"]) == (0, "ok", "ok")
    assert report["emulated"] == emulator.is_active()


@pytest.mark.extended
def test_doctor_finds_a_wrong_head_in_a_command(tmp_path):
    config = shutil.copytree(checkpoint("eagle3"), tmp_path / "head") / "config.json"
    config.write_text(
        json.dumps(json.loads(config.read_text()) | {"vocab_size": 99, "hidden_size": 32})
    )
    speculative = speculating("eagle3", model=str(config.parent))["speculative_config"]
    words = [
        "vllm",
        "serve",
        checkpoint("target"),
        "-sc",
        json.dumps(speculative),
        "--enforce-eager",
    ]
    done = subprocess.run(
        [sys.executable, "-m", "ascend_spec.tools.cli", "doctor", *words],
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 1
    assert "problem  vocabulary" in done.stdout
    assert "problem  hidden size" in done.stdout
    assert done.stdout.splitlines()[-1].startswith("problem  verdict: not ready (problems: ")


@on_v1
@pytest.mark.extended
def test_audit_catches_the_stock_hosts_block_verify():
    code, report, _ = command(
        "audit", "--additional-config", BLOCK_VERIFY, "--seconds", "4", ASCEND_SPEC="0"
    )
    assert (code, outcomes(report)["joint distribution"], outcomes(report)["NaN"]) == (
        1,
        "biased",
        "warning",
    )


@pytest.mark.extended
@emulated
def test_bench_counts_stay_within_the_kernels_budget():
    flags = ["--cases", "greedy,temperature", "--batch", "1", "--count-at", "1", "--vocab", "32768"]
    _, report, _ = command("bench", *flags)
    for result, launches, loaded in zip(report["results"], (2, 4), (1.1, 1.3), strict=True):
        kernels, host, whole = (
            result["counts"]["triton"],
            result["counts"]["host"],
            result["logits_bytes"],
        )
        assert kernels["launches"] == launches < host["launches"]
        assert whole < kernels["bytes_loaded"] < loaded * whole
        assert 0 < kernels["peak_temporary_bytes"] < 0.1 * whole
        assert ("host" in result["milliseconds"]) == IS_V1


@pytest.mark.extended
@emulated
def test_bench_runs_every_case_beside_the_host():
    _, report, _ = command("bench", "--batch", "2", "--count-at", "2", "--vocab", "300")
    assert [result["case"] for result in report["results"] if result["counts"]] == list(CASES)
    for result in report["results"]:
        assert len(result["counts"]) == 5
        assert all(work["bytes_loaded"] > 0 for work in result["counts"].values())


@pytest.fixture
def installed(tmp_path):
    """The package from a wheel, ahead of the checkout on the import path."""
    uv, source = [sys.executable, "-m", "uv", "--quiet"], tmp_path / "source"
    subprocess.run([*uv, "build", "--sdist", "--wheel", "--out-dir", source, ROOT], check=True)
    target = ["--python", sys.executable, "--target", tmp_path / "site"]
    subprocess.run([*uv, "pip", "install", "--no-deps", *target, *source.glob("*.whl")], check=True)
    return tmp_path / "site"


@on_v1
@emulated
@pytest.mark.extended
def test_acceptance_from_a_wheel_starts_the_emulator_itself(installed, tmp_path):
    config = json.dumps(speculating("eagle3")["speculative_config"])
    flags = ["--model", checkpoint("target"), "--speculative-config", config, "--max-tokens", "8"]
    code, report, log = command(
        "acceptance",
        *flags,
        "--time-at",
        "2",
        program=[installed / "bin" / "ascend-spec"],
        cwd=tmp_path,
        PYTHONPATH=str(installed),
        ASCEND_SPEC_HOST_DEFAULTS="0",
    )
    assert (code, report["total_num_output_tokens"], report["emulated"]) == (0, 16 * 8, True)
    assert (
        report["num_draft_tokens"] == 3 * report["num_drafts"] > report["num_accepted_tokens"] > 0
    )
    assert report["timings"][0]["seconds_per_token"] > 0
    assert "rule: standard" in log
    assert (installed / "ascend_spec" / "ops" / "__pycache__").exists(), "the checkout ran instead"
