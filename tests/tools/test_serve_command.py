"""A command is read as a shell would read it, and nothing in it is executed."""

import json
import subprocess

import pytest

from ascend_spec.tools import ToolError
from ascend_spec.tools.launch.serve_command import ServeCommand

SCRIPTS = {
    "quotes": r"""M=/m; N='a  b'
vllm serve "$M"/x --a "$N" $N a\ b "q\"\$\\" '$M' $'t\tu' "${M}y $N" --b='{"p": "'"$M"'"}' ''""",
    "defaults": 'E=\nvllm serve m --a "${U:-c d}" ${E:-1} "${E-2}" "${U:+x}" "${1:+$1:}z" ${2:-9}',
    "arithmetic": 'R=3\nvllm serve m --a $((R * 2 + $1)) "$(( (R + 1) / 2 )),$((R % 2))"',
    "arrays": 'A=(--x "b c")\nA+=(--y)\nB=()\nvllm serve m "${A[@]}" "${B[@]}" ${A[0]} "$@"',
    "if": """R=$1; A=()
if [ "$R" -gt 9 ]; then A=(--a); elif (( R > 1 )); then A=(--b); else A=(--c); fi
if [[ -z "${U:-}" && $R == 7 ]]; then T=1; else T=2; fi
[ "$T" = 2 ] && T=3
[ -n "$T" ] || T=4
vllm serve m "${A[@]}" -tp $T""",
    "case": 'case "$1" in 0) A=x;; 6|7) A=y;; *) A=z;; esac\nvllm serve m --a $A',
    "printf": """C="$(printf '{"k": %d, "m": "%s"}' 3 "a b")"\nvllm serve m -sc "$C" $(echo --z)""",
    "heredoc": 'K=3\nC=$(cat <<END\n{"k": $K}\nEND\n)\nvllm serve m -sc "$C"',
    "plumbing": "set -eu\nf() {\n  exec vllm serve m --a 1 2>&1 --b 2\n}\nf | cat",
    "non-ASCII": 'M=模型 # 注释\nvllm serve "/权重/$M" --a é',
}


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(text, name="launch.sh", **how):
        (tmp_path / name).write_text(text, **how)
        return name

    return write


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_words_are_those_that_bash_gives(script, tmp_path, name):
    script('#!/bin/sh\nshift; printf "%s\\0" "$@"', "vllm")
    (tmp_path / "vllm").chmod(0o755)
    words = ["bash", script(SCRIPTS[name]), "7"]
    env = {"PATH": f"{tmp_path}:/usr/bin:/bin"}
    by_bash = subprocess.run(words, env=env, capture_output=True, text=True, check=True).stdout
    assert ServeCommand.parse(words).arguments == by_bash.split("\0")[:-1]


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
"""  # noqa: W291
    command = ServeCommand.parse([script(text, **how)])
    assert command.arguments == ["/models/a", "--speculative-config", '{"method": "mtp"}']
    assert command.variables == {"FROM_FILE": "1", "MODEL": "/models/a", "A": "1"}
    assert command.unset == ["http_proxy"]
    assert "/nowhere/set_env.sh" in command.notes[0]
    assert "LIBS" in command.notes[1]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["env.sh", "launch.sh"]


def test_what_the_verdict_needs_is_named_and_can_be_given(script):
    name = script("M=<YOUR_MODEL>\nvllm serve $M --port $1 -tp $2 -sc '{\"model\": \"'$HEAD'\"}'")
    with pytest.raises(ToolError, match=r"needs <YOUR_MODEL>, \$2, \$HEAD, whose"):
        ServeCommand.parse([name])
    arguments = ServeCommand.parse(["M=m", "HEAD=h", name, "80", "2"]).arguments
    assert arguments == ["m", "--port", "80", "-tp", "2", "-sc", json.dumps({"model": "h"})]


def test_a_value_that_depends_on_a_command_is_not_guessed(script):
    name = script("T=1\nif grep -q x y; then T=2; fi\nvllm serve m -tp $T")
    with pytest.raises(ToolError, match=r"needs \$T"):
        ServeCommand.parse([name])


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("A=1\nvllm serve m -sc '{\n", "not valid shell syntax"),
        ("vllm serve m \\\n  # --a \\\n  --b 1\n", "line 3: --b is not part of the command"),
        ("echo vllm serve m\n", "has no `vllm serve` command"),
    ],
)
def test_a_script_that_would_not_do_what_it_says(script, text, said):
    with pytest.raises(ToolError, match=said):
        ServeCommand.parse([script(text)])


def test_words_from_a_shell_stay_as_they_are():
    command = ServeCommand.parse(
        ["--", "A=$b", "/bin/vllm", "serve", "$M", "-sc.method=x", "-dp", "2"]
    )
    assert (command.variables, command.arguments[0]) == ({"A": "$b"}, "$M")
    assert command.without("speculative-config".__eq__).arguments == ["$M", "-dp", "2"]
