"""A back end serves only after a trial in another process, where a fault can do no harm."""

import json
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import torch

from ascend_spec.ops.native import TIMED_ROWS
from ascend_spec.ops.torch_backend import TorchBackend
from ascend_spec.options import ConfigError
from ascend_spec.trial import backends, contests, stages
from ascend_spec.trial.backends import NoBackend, choose_backend
from ascend_spec.trial.warmup import Calls, WarmupSpec
from tests.support import planted_trial
from tests.support.device import ACCELERATOR

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(bool(ACCELERATOR), reason="needs Triton's interpreter"),
]
EXTENDED = pytest.mark.extended
CPU, QUICK = torch.device("cpu"), "kernels=torch"
SPEC = {"vocab": 300, "dtype": torch.float32, "device": CPU}
CAUSES = {
    "compile error": "RuntimeError: ub overflow",
    "wrong token": "mixed filters gave the tokens .* where the CPU gives",
    "crash": "its process ended with code -6: .*exception 507035",
    "hang": "it made no progress in 3 s",
}


@pytest.fixture
def choose(monkeypatch, tmp_path):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    for owner, name in (
        (stages, "COMMAND"),
        (backends, "_is_accelerator"),
        (backends, "make_backend"),
    ):
        monkeypatch.setattr(owner, name, getattr(owner, name))  # It is put back afterwards.

    def choose(*plants, wanted="auto", vocab=300, **settings):
        monkeypatch.setenv(stages.TIME_LIMIT, "3" if "hang" in str(plants) else "")
        planted_trial.with_faults(*plants)
        return choose_backend(wanted, vocab, torch.float32, CPU, **settings)

    return choose


@pytest.mark.parametrize(
    "fault", [pytest.param(name, marks=[EXTENDED] * (name != "hang")) for name in CAUSES]
)
def test_torch_serves_if_the_kernels_fail(choose, fault):
    choice = choose(f"triton={fault}")
    assert choice.backend.name == "torch"
    assert re.search(CAUSES[fault], choice.warning)


def test_wrong_tokens_are_remembered_for_their_build_until_their_file_is_deleted(choose):
    with pytest.raises(NoBackend, match=CAUSES["wrong token"]) as refusal:
        choose("torch=wrong token", wanted="torch")
    with pytest.raises(NoBackend, match=CAUSES["wrong token"]):
        choose(wanted="torch")
    (path,) = re.findall(r"delete (\S+\.json)", str(refusal.value))
    Path(path).unlink()
    assert choose(wanted="torch").backend.name == "torch"


@EXTENDED
@pytest.mark.parametrize("fault", ["hang", "no memory", "crash", "compile error"])
def test_the_next_start_tries_again_after_any_other_failure(choose, fault):
    with pytest.raises(NoBackend) as refusal:
        choose(f"torch={fault}", wanted="torch")
    assert "delete" not in str(refusal.value)
    assert choose(wanted="torch").backend.name == "torch"


@EXTENDED
def test_a_later_stage_that_failed_is_tried_again(choose):
    assert "Triton launches them" in choose(QUICK, "direct launch=no memory").because
    assert "Triton launches them" not in choose(QUICK).because


@EXTENDED
def test_slow_compiles_are_progress(choose, monkeypatch):
    """The first call compiles several kernels, which together take longer than the limit."""
    planted_trial.with_faults("each compile=3")
    monkeypatch.setenv(stages.TIME_LIMIT, "8")
    assert choose_backend("triton", 300, torch.float32, CPU).backend.name == "triton"


@EXTENDED
def test_a_trial_that_keeps_making_progress_ends_in_time(choose, monkeypatch):
    monkeypatch.setitem(stages._BUDGETS, "torch", 15 / 120)
    with pytest.raises(NoBackend, match="it ran out of time"):
        choose("torch=crawling", wanted="torch")


def test_both_trials_fit_in_the_time_that_vllm_gives_an_engine():
    assert sum(stages._BUDGETS.values()) * stages._DEFAULT_LIMIT_S < 600


@EXTENDED
def test_kernels_that_were_asked_for_are_refused_by_name(choose):
    with pytest.raises(ConfigError, match=r"start-up check.*ub overflow.*Set backend to"):
        choose("triton=compile error", wanted="triton")


@EXTENDED
def test_the_real_kernels_pass_with_a_graph_and_a_direct_launch(choose):
    choice = choose(wanted="triton", warmup=WarmupSpec(drafts_in_graphs=True, lookup="optional"))
    assert choice.lookup_failure is None
    assert choice.because == "its kernels passed their check on this device"
    assert choice.backend._launcher._direct


def test_a_direct_launch_that_fails_leaves_the_rest_of_the_trial(choose, monkeypatch):
    choice = choose(QUICK, "direct launch=crash", "not native=slow")
    assert choice.backend._places == ["triton", "native"]
    assert re.search(f"Triton launches them.*{CAUSES['crash']}", choice.because)
    assert "torch is faster for the argmax near 4, 64, 512 rows" in choice.because


@pytest.mark.parametrize("fault", ["wrong token", pytest.param("crash", marks=EXTENDED)])
def test_a_lookup_that_nobody_asked_for_fails_alone(choose, fault):
    choice = choose(f"lookup={fault}", wanted="torch", warmup=WarmupSpec(lookup="optional"))
    assert re.search("lookup gave the tokens|ended with code -6", choice.lookup_failure)


@EXTENDED
def test_a_lookup_that_was_asked_for_is_part_of_the_check(choose):
    with pytest.raises(NoBackend, match="lookup gave the tokens"):
        choose("lookup=wrong token", wanted="torch")


@EXTENDED
def test_native_operators_that_hang_cost_their_limit_and_nothing_else(choose, monkeypatch):
    planted_trial.with_faults(QUICK, "native=hang")
    outcomes, _ = stages.outcomes_of("triton", stages.TrialSpec(**SPEC, times_native=True))
    assert f"no progress in {contests.NATIVE_LIMIT_S} s" in outcomes["native"]["failure"]
    assert outcomes["check"] == outcomes["direct launch"] == planted_trial.PASSED


@EXTENDED
def test_a_device_without_nan_passes_a_check_without_nan(choose):
    with pytest.raises(NoBackend, match="the torch back end failed"):
        choose("torch=no NaN", wanted="torch")
    assert choose("torch=no NaN", wanted="torch", has_nan=False).warning is None


def test_ranks_share_a_failed_start_and_the_next_start_tries_again(choose, monkeypatch, tmp_path):
    def check(_):
        return stages.outcomes_of("torch", spec)[0]["check"]["failure"]

    spec, starts = stages.TrialSpec(**SPEC), tmp_path / "starts"
    path = stages.file_for("torch", CPU, spec)
    monkeypatch.setattr(stages, "file_for", lambda *_: path)  # So that all arrive at once.
    monkeypatch.setattr(stages, "COMMAND", ["sh", "-c", f"echo >> {starts}; sleep 1; false"])
    with ThreadPoolExecutor(8) as ranks:
        (failure,) = set(ranks.map(check, range(8)))
    assert "its trial could not start: its process ended with code 1" in failure
    assert starts.read_text() == "\n"
    check(0)
    assert starts.read_text() == "\n\n"
    assert not list(path.parent.iterdir())


@pytest.mark.parametrize(
    "stored", [b"", b"{}", b"[]", b"\xff", b'{"check": {"fail', b'{"check": 1}', b'{"check": {}}']
)
def test_a_damaged_file_counts_as_none(tmp_path, stored):
    (path := tmp_path / "trial.json").write_bytes(stored)
    passed = {"check": planted_trial.PASSED}
    assert stages.once_a_machine(path, lambda known: known or passed) == passed
    assert stages.once_a_machine(path, lambda known: known) == passed
    assert [*tmp_path.iterdir()] == [path]


def test_what_was_timed_after_a_stage_without_a_verdict_is_not_kept(tmp_path):
    passed, path = planted_trial.PASSED, tmp_path / "trial.json"
    hiccup = {"failure": "no memory", "value": None, "is_verdict": False}
    outcomes = {"check": passed, "direct launch": hiccup, "native": passed}
    assert stages.once_a_machine(path, lambda known: outcomes) == outcomes
    assert stages.once_a_machine(path, lambda known: known) == {"check": passed}


def test_a_write_that_fails_leaves_the_file_as_it_was(tmp_path, monkeypatch):
    def fill_the_disk(path, text):
        path.write_bytes(text[:9].encode())
        raise OSError("No space left on device")

    path, passed = tmp_path / "trial.json", {"check": planted_trial.PASSED}
    stages.once_a_machine(path, lambda known: passed)
    monkeypatch.setattr(Path, "write_text", fill_the_disk)
    stages.once_a_machine(path, lambda known: known | {"host": planted_trial.PASSED})
    assert json.loads(path.read_bytes()) == passed


@EXTENDED
def test_the_process_knows_an_npu_without_torchs_autoload(tmp_path):
    """As the real one does, this torch_npu tells torch of its device when it is imported."""
    (tmp_path / "torch_npu.py").write_text(
        "import torch, types\n"
        "torch.utils.rename_privateuse1_backend('npu')\n"
        "npu = types.SimpleNamespace(set_compile_mode=lambda **_: None)\n"
    )
    script = (
        "import torch, torch_npu\n"
        "from ascend_spec.trial import stages\n"
        "spec = stages.TrialSpec(vocab=300, dtype=torch.float32, device=torch.device('npu', 0))\n"
        "print(stages._with_missing_stages('torch', spec, {}))"
    )
    env = {**os.environ, "PYTHONPATH": str(tmp_path), "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    said = subprocess.check_output([sys.executable, "-c", script], env=env, text=True)
    assert "Device 'npu' does not have a corresponding module" in said  # It got as far as that.


@pytest.mark.parametrize("text", ["soon", "0", "-1", "inf", "nan"])
def test_a_bad_time_limit_is_named(monkeypatch, text):
    monkeypatch.setenv(stages.TIME_LIMIT, text)
    with pytest.raises(ConfigError, match=f"{stages.TIME_LIMIT} must be .* got '{text}'"):
        stages.time_limit()


def test_all_ranks_choose_alike(monkeypatch, tmp_path):
    def outcomes_of(name, spec):
        native = planted_trial.PASSED | {"value": {"argmax": [4, 64], "deep cut": [512]}}
        return {"check": planted_trial.PASSED, "native": native}, tmp_path

    def beside(*answers):
        """The other rank answers: has it Triton, its trial's failure, its winners, its failure."""
        theirs = iter(answers)
        return partial(choose_backend, of_all_ranks=lambda ours: [ours, next(theirs, None)])

    monkeypatch.setattr(backends, "_is_accelerator", lambda device: True)
    monkeypatch.setattr(backends, "outcomes_of", outcomes_of)
    monkeypatch.setattr(backends, "make_backend", lambda *_: TorchBackend())
    args = "auto", 300, torch.float32, CPU
    assert beside(False)(*args).because == "Triton is not installed"
    assert "ub overflow" in beside(True, "ub overflow")(*args).warning
    assert "in its worker" in beside(True, None, {}, "in its worker")(*args).warning
    because = beside(True, None, {"argmax": [64, 512]})(*args).because
    assert because.endswith("on this device; torch is faster for the argmax near 64 rows")


class TestTheContest:
    """The clock is the test's own, and moves by what a contender is said to take."""

    def wins(self, monkeypatch, seconds, wrong=()):
        now = [0.0]

        class Contender(TorchBackend):
            def __init__(self, native):
                self.is_native = bool(native)

            def verify(self, logits, bounds, drafts, batch, q, **serving):
                job = "small top-k" if batch.hints.max_top_k else "deep cut"
                job = "argmax" if batch.hints.all_greedy else job
                now[0] += seconds(self.is_native, job, len(logits))
                logits = -logits if self.is_native and job in wrong else logits
                return super().verify(logits, bounds, drafts, batch, q, **serving)

        monkeypatch.setattr(time, "monotonic", lambda: now[0])
        spec = stages.TrialSpec(vocab=100, dtype=torch.float32, device=CPU)
        jobs, starts = Calls(100, torch.float32, CPU).jobs(), []
        wins = contests.native_wins(Contender, spec, jobs, lambda _: starts.append(now[0]))
        return wins, now[0] - starts[0]

    def test_a_rival_wins_where_it_is_surely_faster(self, monkeypatch):
        def seconds(is_native, job, rows):
            by_kernels = {"argmax": 1.05, "small top-k": 0.5, "deep cut": rows / 32}
            return 1e-3 * (1 if is_native else by_kernels[job])

        assert self.wins(monkeypatch, seconds)[0] == {"deep cut": [64, 512]}

    def test_a_rival_with_other_tokens_never_wins(self, monkeypatch):
        wins, _ = self.wins(monkeypatch, lambda is_native, *_: 2e-3 - 1e-3 * is_native, ["argmax"])
        assert wins == {job: list(TIMED_ROWS) for job in ("small top-k", "deep cut")}

    def test_slow_contenders_end_it_in_time(self, monkeypatch):
        wins, spent = self.wins(monkeypatch, lambda is_native, *_: 0.4 - 0.3 * is_native)
        assert wins == {"argmax": [4]}
        assert spent < contests.NATIVE_LIMIT_S
