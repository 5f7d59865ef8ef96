"""A command is read as a shell would read it, and nothing in it is executed."""

import json
import os
import random
import subprocess

import pytest

from ascend_spec.tools import ToolError
from ascend_spec.tools.launch.serve_command import ServeCommand

SCRIPTS = {
    "quotes": r"""M=/m; N='a  b'
vllm serve "$M"/x --a "$N" $N a\ b "q\"\$\\" '$M' "${M}y $N" --b='{"p": "'"$M"'"}' ''""",
    "defaults": 'E=\nvllm serve m --a "${U:-c d}" ${E:-1} "$E" ${2:-9} "$@"',
    "plumbing": "set -euo pipefail\nmkdir -p x && nohup vllm serve m --a 1 2>&1 --b 2 | cat",
    "non-ASCII": 'M=模型 # 注释\nvllm serve "/权重/$M" --a é',
    "the home folder": "M=~/models\nvllm serve ~/m --a $M '~/n'",
    "a tag that is no blank": """vllm serve m --a '{"reasoning_start_str": "<think>"}'""",
}
REFUSED = {
    "if [[ $1 == *7* ]]; then Q=--q; fi": "if",
    "set -a": "set -a",
    "declare -x V=1": "declare",
    "TP=$1; shift": "shift",
    "while true; do break; done": "while",
    "small() { TP=1; }": r"\(\)",
    "E=false; $E && A=--enforce-eager": "may not take effect",
    'echo ${Q:+--quantization "$Q"}': r"\$\{",
    "A=(--x)": r"\(",
    "cd /": "cd",
    "echo $((1 + 1))": r"\$\(",
}
_VALUES = ["a", "'b  c'", '"$A"', "$B", '"x$1"', "${U:-d e}", r"f\ g", '""', "~/h", "$A$B", "'$A'"]
_VALUES += ['"$@"', "{1,2}", "*", '"\\$"', "$(echo i)", "j#k", "${A}l", "$#", "A=~/m", "\\\n n"]
_LINES = [
    "A={}",
    "B={}",
    "export A={}",
    "export B={} C={}",
    "export A",
    "unset A",
    "# {}",
    "A={} B={}",
]
_LINES += [
    "echo {} >/dev/null",
    "true && B={}",
    "A={} true",
    "A={} | cat",
    "false || A={}",
    "A+={}",
]


def generated(draw):
    def filled(line):
        return line.format(*draw.choices(_VALUES, k=line.count("{}")))

    serve = draw.choice(["", "C={} ", "exec ", "env C={} "]) + "vllm serve m --a {} {} {}"
    lines = ["A=0 B='1 2'", *draw.choices(_LINES, k=2), serve]
    return draw.choice(["\n", "\n", " ;\n"]).join(map(filled, lines))


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(text, name="launch.sh", **how):
        (tmp_path / name).write_text(text, **how)
        return name

    return write


@pytest.fixture
def by_bash(script, tmp_path):
    """Returns what a stub `vllm` gets: its variables A, B and C, and its arguments."""
    script('#!/bin/sh\nshift; printf "%s\\0" "${A-none}" "${B-none}" "${C-none}" "$@"', "vllm")
    (tmp_path / "vllm").chmod(0o755)
    env = {"PATH": f"{tmp_path}:/usr/bin:/bin", "HOME": os.environ["HOME"]}

    def run(words):
        done = subprocess.run(["bash", *words], env=env, capture_output=True, text=True, check=True)
        return done.stdout.split("\0")[:-1]

    return run


def by_us(words):
    command = ServeCommand.parse(words)
    return [*(command.variables.get(name, "none") for name in "ABC"), *command.arguments]


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_words_are_those_that_bash_gives(script, by_bash, name):
    words = [script(SCRIPTS[name]), "7"]
    assert by_us(words) == by_bash(words)


def test_a_generated_script_is_read_as_bash_runs_it_or_refused(script, by_bash):
    draw, read = random.Random(0), 0
    for _ in range(1500):
        words = [script(text := generated(draw)), "7 8", "9"]
        try:
            command, ours = ServeCommand.parse(words), by_us(words)
        except ToolError:
            continue
        if not command.notes:  # A note names a variable that is left out.
            assert ours == by_bash(words), text
            read += 1
    assert read > 150


@pytest.mark.parametrize("line", REFUSED)
def test_the_rest_is_refused_with_its_line_and_the_way_out(script, line):
    with pytest.raises(ToolError, match=f"line 2: .*{REFUSED[line]}.* before `vllm serve` in the"):
        ServeCommand.parse([script(f"#!/bin/bash\n{line}\nvllm serve m\n"), "7"])


def test_the_servers_module_is_a_server(script):
    name = script("python3 -m vllm.entrypoints.openai.api_server -tp 2 --model m")
    assert ServeCommand.parse([name]).arguments == ["m", "-tp", "2"]


@pytest.mark.parametrize("how", [{}, {"newline": "\r\n", "encoding": "utf-8-sig"}])
def test_a_launch_script_runs_nothing_and_needs_no_port(script, tmp_path, monkeypatch, how):
    monkeypatch.setenv("http_proxy", "x")
    script("export FROM_FILE=1\ntouch ran\n", "env.sh")
    text = """source /nowhere/set_env.sh
source "$(dirname "$0")/env.sh"
export MODEL=/models/a LIBS="$(touch ran):$LIBS"
unset http_proxy
LOCAL=1; rm -rf launch.sh
nohup env A=1 vllm serve $MODEL --port $2 --host <YOUR_IP> \\
  --speculative-config '{"method": "mtp"}' 2>&1 | tee log &
"""
    command = ServeCommand.parse([script(text, **how)])
    assert command.arguments == ["/models/a", "--speculative-config", '{"method": "mtp"}']
    assert command.variables == {"FROM_FILE": "1", "MODEL": "/models/a", "A": "1"}
    assert command.unset == ["http_proxy"]
    assert "set_env.sh is not read" in command.notes[0]
    assert "LIBS" in command.notes[1]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["env.sh", "launch.sh"]


def test_what_the_verdict_needs_is_named_and_can_be_given(script):
    name = script("M=<YOUR_MODEL>\nvllm serve $M --port $1 -tp $2 -sc '{\"model\": \"'$HEAD'\"}'")
    with pytest.raises(ToolError, match=r"needs <YOUR_MODEL>, \$2, \$HEAD, whose"):
        ServeCommand.parse([name])
    arguments = ServeCommand.parse(["M=m", "HEAD=h", name, "80", "2"]).arguments
    assert arguments == ["m", "--port", "80", "-tp", "2", "-sc", json.dumps({"model": "h"})]


@pytest.mark.parametrize("flag", ["--max-lora-rank $(cat rank)", """--kv '{"kv_port": '$P}"""])
def test_a_value_that_is_not_known_is_not_guessed(script, flag):
    with pytest.raises(ToolError, match=r"needs \$"):
        ServeCommand.parse([script(f"vllm serve m {flag}")])


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("A=1\nvllm serve m -sc '{\n", "line 2: .* a quote that is left open"),
        ("vllm serve m \\\n  # --a \\\n  --b 1\n", "line 3: --b is not part of the command"),
        ("vllm serve m \\ \n  --api-key=hush\n", "line 2: --api-key is not part of the command"),
        ("vllm serve m --a ${HOSTNAME:-x}", r"needs \$HOSTNAME"),
        ("echo A=1 >launch.sh; source ./launch.sh", "a file that the script may write"),
        ("export SK=a{hush,d}", "^[^,]*, line 1: cannot follow braces that bash expands without"),
        ("echo vllm serve m\n", "has no `vllm serve` command"),
    ],
)
def test_a_script_that_would_not_do_what_it_says(script, monkeypatch, text, said):
    monkeypatch.delenv("HOSTNAME", raising=False)
    with pytest.raises(ToolError, match=said):
        ServeCommand.parse([script(text)])


def test_words_from_a_shell_stay_as_they_are():
    command = ServeCommand.parse(
        ["--", "A=$b", "/bin/vllm", "serve", "$M", "-sc.method=x", "-dp", "2"]
    )
    assert (command.variables, command.arguments[0]) == ({"A": "$b"}, "$M")
    assert command.without("speculative-config".__eq__).arguments == ["$M", "-dp", "2"]
