"""`ascend-spec qualify` on real servers: it says go, and it names each fault that is planted."""

import json
import shlex
import signal
import subprocess
import sys

import psutil
import pytest
import requests

from ascend_spec.tools.acceptance.metrics import Snapshot
from ascend_spec.tools.cli import main
from ascend_spec.tools.client import Client
from ascend_spec.tools.qualify.examination import deployment_at
from ascend_spec.tools.qualify.results import ROLES
from tests.checkpoints import LETTERS
from tests.support.engine import engine_args, speculating
from tests.support.host import on_v1
from tests.support.server import as_flags, serve, serve_together

pytestmark = [on_v1, pytest.mark.extended]
PLANTED = {"worker_cls": "tests.support.workers.PlantedWorker"}
QUALIFY = [sys.executable, "-m", "ascend_spec.tools.cli", "qualify", "--json", "--max-tokens", "24"]


def words_of(**args):
    args = engine_args(**args)
    return [args.pop("model"), *as_flags(args)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qualify")
    (folder / "prompts").write_text("\n".join(LETTERS[first:] for first in range(12)))
    (folder / "fault").touch()
    return folder


@pytest.fixture(scope="module")
def servers(folder):
    drafting = speculating("eagle3")
    # Left to choose, the plugin may find argmax faster for so small a model.
    sampling = speculating("eagle3", draft_sample_method="probabilistic")
    roles = [({}, "0"), (drafting, "0"), (sampling | PLANTED, "1")]
    commands = [
        (
            model,
            flags,
            folder / f"{index}.log",
            {"ASCEND_SPEC": on, "PLANTED": str(folder / "fault")},
        )
        for index, ((model, *flags), on) in enumerate((words_of(**args), on) for args, on in roles)
    ]
    with serve_together(commands) as started:
        yield started


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("biased", "sampling is biased"),
        ("wrong token", "greedy replies have a wrong token"),
        ("slow", "is the fastest"),
        ("", None),
    ],
)
def test_running_servers(servers, folder, fault, said):
    (folder / "fault").write_text(fault)
    flags = ["--prompts", folder / "prompts", "--concurrency", "4", "--minutes", "1.2"]
    for flag, server in zip(("--no-speculation-url", "--stock-url", "--url"), servers, strict=True):
        flags += [flag, server.url]
    done = subprocess.run([*QUALIFY, *flags], capture_output=True, text=True, check=False)
    report = json.loads(done.stdout)
    assert LETTERS[4:] not in done.stdout
    if said:
        assert (done.returncode, report["verdict"]) == (1, "no-go (emulated)")
        assert said in report["reason"]
    else:  # The speeds are this machine's, and decide nothing here.
        assert report["audit"]["verdict"] != "biased"
        assert (
            report["greedy_agreement"]["plugin"].items() >= {"replies": 12, "tokens": 288}.items()
        )
        assert not report["greedy_agreement"]["plugin"]["gaps"]
        assert report["ratios"][0]["mean acceptance length"][0] > 1.1


def test_each_server_shows_its_role_and_doctor_reads_it(servers, capsys):
    roles = [deployment_at(Client(server.url, 30)).role for server in servers]
    assert roles == list(ROLES)
    assert [main(["doctor", "--url", server.url]) for server in servers[1:]] == [1, 0]
    assert "eagle3, at most 3 passes, schedule none" in capsys.readouterr().out


def test_a_client_sees_the_steps_that_the_counters_count(servers, folder, capsys):
    (folder / "fault").write_text("")
    flags = ["--prompts", str(folder / "prompts"), "--max-tokens", "32", "--concurrency", "2"]
    assert main(["acceptance", "--url", servers[2].url, *flags]) == 0
    assert "from the spread of 12 prompts" in capsys.readouterr().out


def test_tune_reads_a_running_server(folder, capsys):
    options = {"ascend_spec": {"draft_len_schedule": "auto"}}
    model, *flags = words_of(**speculating("eagle3"), additional_config=options)
    with serve(model, *flags, log_file=folder / "auto.log") as server:
        flags = ["--prompts", str(folder / "prompts"), "--concurrency", "2", "--seconds", "30"]
        main(["tune", "--json", "--url", server.url, *flags])
        steps, tokens = (server.metric(f"ascend_spec:timed_{n}_total") for n in ("steps", "tokens"))
        assert 0 < steps <= tokens <= server.metric("vllm:generation_tokens_total")
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert rows
    assert all(1 <= row["mean_length"][0] <= row["setting"]["length"] + 1 for row in rows)


def test_metrics_tell_the_kinds_of_request_apart(servers):
    kinds = {"greedy": {"temperature": 0}, "sampled": {}, "seeded": {"seed": 1}}
    kinds["grammar"] = {"structured_outputs": {"regex": "X{40}"}}
    server = servers[2]
    for kind, params in kinds.items():
        before = Snapshot.parse(requests.get(f"{server.url}/metrics").text).total
        requests.post(f"{server.url}/v1/completions", json={"prompt": "abc", **params})
        counts = Snapshot.parse(requests.get(f"{server.url}/metrics").text).total - before
        assert (list(counts.by_kind), list(counts.by_context)) == ([kind], ["0-1k"])
        ours = counts.by_kind[kind]
        assert (ours.drafts, ours.per_position) == (counts.drafts, counts.per_position)
        assert (counts.verified.drafts == 0) == (kind == "grammar")


@pytest.mark.parametrize("ending", ["dies", "Ctrl-C"])
def test_it_starts_a_script_itself_and_leaves_no_process(folder, ending):
    (folder / "fault").write_text(ending)
    command = shlex.join(["vllm", "serve", *words_of(**speculating("eagle3"), **PLANTED)])
    script = f"export PLANTED={folder}/fault\nnohup {command} --api-key hush-hush --port $1 &\n"
    (folder / "launch.sh").write_text(script)
    flags = ["--prompts", folder / "prompts", "--concurrency", "2", "--minutes", "8"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    seen = set()
    with subprocess.Popen([*QUALIFY, *flags, folder / "launch.sh"], **pipes) as process:
        for line in process.stderr:
            seen.update(psutil.Process(process.pid).children(recursive=True))
            if ending == "Ctrl-C" and "round 2" in line:
                process.send_signal(signal.SIGTERM)  # A background job ignores SIGINT.
        output = process.stdout.read()
    report = json.loads(output)
    assert len(seen) > 1
    assert not [child for child in seen if child.is_running()]
    assert "hush-hush" not in output
    assert report["servers"]["plugin"]["started"]
    if ending == "dies":
        assert (process.returncode, report["verdict"]) == (1, "no-go (emulated)")
        assert "the plugin's server died" in report["reason"]
        assert "K: 3" in report["servers"]["plugin"]["summary"]
    else:
        assert (process.returncode, report["verdict"]) == (130, "inconclusive (emulated)")
        assert report["figures"][0]["rounds"] >= 1
