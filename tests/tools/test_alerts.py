"""The alert rules, on made-up series, through `promtool`."""

import json
import subprocess

import pytest

from ascend_spec.policy.collapse import FEWEST_DRAFTS, collapsed_below
from tests.support.prometheus import ALERTS, program

STEADY = "0+1500x90"


def replica(name, accepted, drafts="0+1000x90", model="m"):
    labels = f'{{instance="{name}", engine="0", model_name="{model}"}}'
    names = (f"vllm:spec_decode_num_{kind}_total{labels}" for kind in ("accepted_tokens", "drafts"))
    return dict(zip(names, (accepted, drafts), strict=True))


def info(name, backend):
    return {f'ascend_spec:info{{instance="{name}", engine="0", backend="{backend}"}}': "1+0x90"}


def failures(name, values):
    return {f'ascend_spec:failed_requests_total{{instance="{name}", cause="nan"}}': values}


CUT = {
    'ascend_spec:drafts_total{instance="b", engine="0", kind="grammar", accepted="-1"}': "0+950x90"
}
DEAD, FALLEN = (round(1000 * collapsed_below(usual)) for usual in (0, 1.5))  # Of 1,000 drafts.
FEW = FEWEST_DRAFTS // 5  # A minute, in the rule's five.
COLLAPSED, APART = "SpecAcceptanceCollapsed", "SpecReplicaApartFromItsFleet"
PAIR = replica("a", STEADY) | replica("b", "0+1300x90")
CASES = {
    "healthy": (PAIR | info("a", "triton") | info("b", "triton"), []),
    "one lacks the plugin": (PAIR | info("a", "triton"), ["SpecEngineWithoutPlugin"]),
    "broken from its start": (replica("b", f"0+{DEAD - 1}x90"), [COLLAPSED]),
    "barely alive": (replica("b", f"0+{DEAD + 1}x90"), []),
    "just enough drafts": (replica("b", "0+0x90", drafts=f"0+{FEW + 1}x90"), [COLLAPSED]),
    "too few drafts": (replica("b", "0+0x90", drafts=f"0+{FEW - 1}x90"), []),
    # The past that the rule sees ends ten minutes ago, and so holds little of the fall.
    "fallen": (replica("b", f"0+1500x72 {108000 + FALLEN}+{FALLEN - 30}x20"), [COLLAPSED]),
    "lower": (replica("b", f"0+1500x72 {108000 + FALLEN}+{FALLEN + 30}x20"), []),
    "always weaker": (replica("a", STEADY) | replica("b", "0+500x90"), [APART]),
    "of another model": (replica("a", STEADY) | replica("b", "0+500x90", model="n"), []),
    "cut by a grammar": (replica("b", "0+75x90") | CUT, []),
    "nearly idle": (replica("a", STEADY) | replica("b", "0+0x90", drafts="0+2x90"), []),
    "failures": (failures("a", "3+0x90") | failures("b", "0+0x85 1+0x5"), ["SpecRequestsFailed"]),
    "host": (info("b", "host"), ["SpecFellBackToTorch"]),
    "torch": (info("b", "torch"), ["SpecFellBackToTorch"]),
}


@pytest.mark.parametrize("case", CASES)
def test_what_fires(tmp_path, case):
    series, alerts = CASES[case]
    firing = {
        "expr": 'count by (alertname, instance) (ALERTS{alertstate="firing"})',
        "eval_time": "88m",
        "exp_samples": [
            {"labels": f'{{alertname="{name}", instance="b"}}', "value": 1} for name in alerts
        ],
    }
    inputs = [{"series": name, "values": values} for name, values in series.items()]
    test = {"interval": "1m", "input_series": inputs, "promql_expr_test": [firing]}
    (path := tmp_path / "t.yml").write_text(
        json.dumps({"rule_files": [str(ALERTS)], "tests": [test]})
    )
    command = [program("promtool"), "test", "rules", path]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
