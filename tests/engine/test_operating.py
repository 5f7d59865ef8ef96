"""`tune`, the hints of `acceptance`, `doctor --weights` and the monitoring, on real engines."""

import io
import json
import shutil
from contextlib import redirect_stdout

import pytest
import requests
import torch
import yaml
from safetensors.torch import load_file, save_file

from tests.checkpoints import POISON, checkpoint
from tests.support.engine import Engine, engine_args, speculating, with_graphs
from tests.support.host import IS_V1, extended_on_v2, on_v1
from tests.support.prometheus import ALERTS, DASHBOARD, scraping
from tests.support.server import as_flags, serve_together

EXTENDED = pytest.mark.extended
TEXTS = ["abc", "p", "dd", "ponm", "hello", "jb", "n", "lmo"]


def command(*words, before=None):
    """In a process that has imported the host."""

    def run(llm):
        from ascend_spec.tools.cli import main

        with redirect_stdout(io.StringIO()) as out:
            return main([*map(str, words)]), out.getvalue()

    with Engine(start=False, before=before, env={"VLLM_LOGGING_LEVEL": "ERROR"}) as process:
        code, out = process.call(run)
        assert out, process.log[-4000:]
    return code, json.loads(out)


def flags_of(**args):
    return as_flags(engine_args(**args))


@pytest.fixture(scope="module")
def prompts(tmp_path_factory):
    """One is past the context."""
    path = tmp_path_factory.mktemp("prompts") / "prompts.txt"
    path.write_text("\n".join([*TEXTS, "ponm" * 80]))
    return path


@pytest.fixture(scope="module")
def useless(tmp_path_factory):
    """Engine arguments with a drafter of random weights."""
    folder = shutil.copytree(checkpoint("eagle3"), tmp_path_factory.mktemp("useless") / "drafter")
    weights, generator = load_file(folder / "model.safetensors"), torch.Generator().manual_seed(0)
    for weight in filter(torch.is_floating_point, weights.values()):
        weight.copy_(torch.randn(weight.shape, generator=generator))
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return speculating("eagle3", model=str(folder))


def test_acceptance_starts_an_engine_for_a_conversation_with_a_tool_call(tmp_path):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    messages = [
        {"role": "user", "content": "abc"},
        {"role": "assistant", "content": "dd", "tool_calls": [call]},
        {"role": "tool", "content": "p", "tool_call_id": "1"},
    ]
    (prompts := tmp_path / "prompts.jsonl").write_text(json.dumps({"messages": messages}))
    flags = ["--prompts", prompts, "--max-tokens", 8, "--json"]
    code, report = command("acceptance", *flags_of(**speculating("eagle3")), *flags)
    assert (code, report["total_num_output_tokens"]) == (0, 8)


def with_the_right_lengths_in_every_draft_step():
    """Otherwise the next turn's drafts attend to the tokens that an argmax turn has rejected."""
    from ascend_spec.hosts.worker.state import SpecState

    SpecState.drafts_shape_a_seeded_text = True


@extended_on_v2
@pytest.mark.extended
def test_tune_really_changes_the_length_the_kind_and_the_rule(prompts, tmp_path):
    """The target drafts for itself: only argmax drafts and a mismatch of noise can be rejected."""
    args = speculating("draft_model", drafts=2, model=checkpoint("target"))
    flags = ["--prompts", prompts, "--concurrency", 4, "--seconds", 30 if IS_V1 else 90]
    flags += ["--json", "--no-baseline", "--plot", tmp_path / "p.png"]
    code, report = command(
        "tune", *flags_of(**args), *flags, before=with_the_right_lengths_in_every_draft_step
    )
    lengths = {(*row["setting"].values(),)[:2]: row["mean_length"][0] for row in report["rows"]}
    assert code == 0
    assert lengths.keys() & {(1, "argmax"), (2, "argmax")}
    assert {kind for _, kind in lengths} == {"argmax", "standard", "block", "coupled"}
    for (drafts, kind), length in lengths.items():
        assert length < drafts + 1 if drafts and kind == "argmax" else length == drafts + 1
    assert (report["emulated"], (tmp_path / "p.png").exists()) == (True, True)


@on_v1
@EXTENDED
def test_tune_with_a_servers_command_whose_length_cannot_vary(prompts):
    args = speculating("eagle3", 2) | with_graphs("FULL", [6]) | {"max_num_seqs": 4}
    flags = ["--prompts", prompts, "--concurrency", 2, "--seconds", 10, "--json"]
    serve = ["vllm", "serve", *flags_of(**args)[1:], "--port", 1, "-dp", 2, "--api-key", "k"]
    _, report = command("tune", *flags, *serve)
    assert {row["setting"]["length"] for row in report["rows"]} == {2}
    assert "left out: --port, --data-parallel-size, --api-key." in report["notes"][0]
    assert "Only one K is measured" in report["notes"][1]
    assert report["speedups_over_no_speculation"]["2"][0] > 0


@on_v1
@EXTENDED
def test_each_cause_gets_its_hint(prompts, useless, tmp_path):
    def report(*flags, **args):
        sent = ["--prompts", prompts, "--max-tokens", 40, "--json"]
        return command("acceptance", *flags_of(**args), *sent, *flags)[1]

    by_argmax = speculating("draft_model", model=checkpoint("target"), draft_sample_method="greedy")
    healthy = report(**by_argmax)
    assert ["can be looked up" in hint for hint in healthy["hints"]] == [True]
    assert (
        "Skipped 1 of the prompts as too long for the context: a prompt of " in healthy["notes"][-1]
    )
    assert healthy["settings"]["plugin"].endswith("standard, torch")
    (greedy := tmp_path / "greedy.json").write_text(json.dumps(healthy))
    records = [{"text": t, "category": heat, "temperature": heat} for t in TEXTS for heat in (0, 2)]
    (mixed := tmp_path / "mixed.json").write_text(json.dumps(records))
    for said, found in {
        "Almost nothing": report(**useless),
        "after the first draft": report(**speculating("eagle3")),  # It was trained for one step.
        "The category 2 has": report("--prompts", mixed, **by_argmax),
        "low only above it": report("--temperature", 2, "--compare", greedy, **by_argmax),
    }.items():
        assert said in found.get("hints", [""])[0], str(found["conditional_acceptance_intervals"])


@on_v1
@EXTENDED
def test_doctor_tries_the_weights(prompts, useless):
    for args, outcome in ((speculating("eagle3"), "ok"), (useless, "problem")):
        serve = ["vllm", "serve", *flags_of(**args)[1:]]
        code, report = command("doctor", "--json", "--weights", "--prompts", prompts, *serve)
        assert (
            report["findings"][-2].items() >= {"topic": "predictions", "outcome": outcome}.items()
        )
        assert code == (outcome == "problem")


@on_v1
@EXTENDED
def test_a_fleet_with_a_weak_replica_in_acceptance_and_in_prometheus(prompts, useless, tmp_path):
    commands = [
        (
            checkpoint("poisoned"),
            flags_of(**args, options={"lookup_drafts": 0})[2:],
            tmp_path / f"{index}.log",
            {},
        )
        for index, args in enumerate((speculating("eagle3"), useless))
    ]
    with serve_together(commands) as servers, scraping(servers, tmp_path) as query:
        urls, weak = [server.url for server in servers], servers[1].url
        flags = ["--prompts", prompts, "--max-tokens", 60, "--at-least", 0.1, "--json"]
        code, report = command("acceptance", "--url", *urls, *flags, "--model", servers[0].model)
        assert (code, list(report["replicas"])) == (1, urls)
        assert f"The replica {weak} has" in report["hints"][0]
        assert any("too long for the context" in note for note in report["notes"])
        assert report["kinds"]["greedy"]["num_drafts"] == report["num_drafts"]
        assert requests.post(f"{weak}/v1/completions", json={"prompt": POISON}).status_code == 500
        assert query("min(engine:spec_accepted_per_draft:rate5m) < 0.1")  # The last to be sent to.

        (group,) = yaml.safe_load(ALERTS.read_text())["groups"]
        for rule in group["rules"]:
            found = {f"http://{labels['instance']}" for labels in query(rule["expr"])}
            of_both = "record" in rule or "Torch" in rule["alert"]
            of_none = rule.get("alert") == "SpecEngineWithoutPlugin"
            assert found == (set() if of_none else set(urls) if of_both else {weak}), rule
        for panel in json.loads(DASHBOARD.read_text())["panels"]:
            (expression,) = (target["expr"] for target in panel["targets"])
            for name, value in {"__rate_interval": "5m", "model": ".*", "instance": ".*"}.items():
                expression = expression.replace(f"${name}", value)
            assert query(expression), panel["title"]
