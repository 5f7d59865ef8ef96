"""Follows a launch script to its `vllm serve`, with nothing in it executed.

It reads a flat list of commands, as the host's tutorials have. Anything else that could change the
server's command is refused.
"""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from ascend_spec.tools import ToolError
from ascend_spec.tools.files import read_text
from ascend_spec.tools.launch.serve_words import find_serve
from ascend_spec.tools.launch.shell_words import (
    ASSIGNMENT,
    BLANK,
    GAP,
    Command,
    Unsupported,
    Words,
    commands_in,
)

_WAY_OUT = "Put `ascend-spec qualify`, or this tool, before `vllm serve` in the script itself."
# Bash's own words that branch, repeat, stop or change its state. Other programs can do none of it.
_UNSUPPORTED = re.compile(
    r"if|for|while|until|case|select|function|coproc|time|[{}!]|\[\[|declare|typeset|local|readonly"
    r"|read|readarray|mapfile|getopts|let|eval|shift|cd|pushd|popd|alias|shopt|trap|builtin|command"
    r"|enable|exit|return|exec|\w+(\+|\[.*\]\+?)=.*|printf -v.*"
)
_SET = re.compile(r"( [-+](?:[eux]+|[eux]*o (?:pipefail|errexit|nounset|xtrace)))*")
_LAUNCHERS = re.compile(r"((nohup|exec|setsid|env|\w+=\S*) )*((numactl|taskset) .*)?")
_TOOLCHAINS = ("set_env.sh", "set_env.bash", "activate")  # Long scripts that set only paths.
_MOST_NESTED_FILES = 4


class Script:
    def __init__(
        self, environment: Mapping[str, str], arguments: Sequence[str], folder: Path
    ) -> None:
        self._variables, self._inherited = dict(environment), environment
        self._words = Words(self._variables, arguments, str(folder))
        self._exported, self._text = set(environment), ""
        self.serve: list[str] = []  # Its words, after any of its own assignments.
        self.changed: dict[str, str | None] = {}  # Its environment. None is a variable unset.
        self.notes: list[str] = []

    def read(self, text: str, name: str, depth: int = 0) -> None:
        self._text += (text := text.replace("\r\n", "\n"))
        # A backslash after the last line continues nothing.
        commands, is_sure = commands_in(text.rstrip().removesuffix("\\") + "\n"), True
        for command in commands:
            try:
                succeeds = self._run(command, is_sure, depth)
            except Unsupported as part:
                raise ToolError(
                    f"{name}, line {command.line}: cannot follow {part} without running the "
                    f"script. {_WAY_OUT}"
                ) from None
            if self.serve:
                break
            is_sure = command.end not in ("&&", "|") or (
                command.end == "&&" and is_sure and succeeds
            )
        for command in commands:
            if command.words[0].startswith("--"):
                raise ToolError(
                    f"{name}, line {command.line}: {command.words[0].partition('=')[0]} is not "
                    "part of the command. The line before it must end with a backslash, with no "
                    "blank or comment after that."
                )
            if find_serve(command.words):
                self.notes.append(f"{name} starts further servers. This is about the first.")

    def _run(self, command: Command, is_sure: bool, depth: int) -> bool:
        """Returns whether the command is sure to succeed."""
        if command.end == "?":
            rest = command.words[-1]
            raise Unsupported("a quote that is left open" if rest[0] == "'" else f"`{rest[:2]}`")
        count = next(
            (i for i, word in enumerate(command.words) if not ASSIGNMENT.fullmatch(word)), None
        )
        assignments, written = (
            command.words[:count],
            command.words[count:] if count is not None else [],
        )
        name = " ".join(self._words.of(written[0])).partition(" ")[0] if written else ""
        if not written or name in ("export", "unset", "source", "."):
            if not is_sure or command.end in ("|", "&") or (assignments and name):
                raise Unsupported("a change of variables that may not take effect")
            self._change(name, written[1:] if name else assignments, depth)
            return name not in ("source", ".")
        if GAP.search(name) or not name:
            raise Unsupported("a command whose name is not known")
        if name not in ("echo", "printf", "rm") and find_serve(words := self._expanded(written)):
            return self._serve(words, assignments, is_sure)
        is_set = name == "set" and not _SET.fullmatch(" ".join(["", *written[1:]]))
        if is_set or _UNSUPPORTED.fullmatch(name) or _UNSUPPORTED.fullmatch(" ".join(written[:2])):
            raise Unsupported(f"`{' '.join(written[: 1 + is_set]).partition('=')[0]}`")
        return name in ("mkdir", "echo", "set")

    def _expanded(self, written: list[str]) -> list[str]:
        return [argument for word in written for argument in self._words.of(word)]

    def _change(self, verb: str, written: list[str], depth: int) -> None:
        if verb in ("source", "."):
            self._source(self._expanded(written), depth)
            return
        values = {}
        for word in written:
            name, has_value, value = word.partition("=")
            if not re.fullmatch(r"[A-Za-z_]\w*", name) or name == "IFS":
                raise Unsupported(f"`{f'{verb} {name}'.strip()}`")
            # A blank is to be filled in, which the environment may do.
            if has_value and not (re.fullmatch(BLANK, value) and name in self._inherited):
                values[name] = self._words.value(value, expands_braces=verb == "export")
            if verb == "export":  # It works out all its values before it sets any.
                self._exported.add(name)
            elif verb == "unset":
                self._variables.pop(name, None)
                self._exported.discard(name)
            else:
                self._variables.update(values)
        self._variables.update(values)

    def _serve(self, words: list[str], assignments: list[str], is_sure: bool) -> bool:
        launchers = words[: (find_serve(words) or (0, 0))[0]]
        if not _LAUNCHERS.fullmatch("".join(f"{word.split(' ')[0]} " for word in launchers)):
            raise Unsupported(f"a server that `{launchers[0]}` starts")
        if not is_sure:
            raise Unsupported("a server that starts only after another program")
        self._change("", assignments, 0)
        exported = self._exported | {word.partition("=")[0] for word in assignments}
        values = {name: self._variables.get(name) for name in exported}
        values = dict.fromkeys(self._inherited) | values
        self.changed = {n: value for n, value in values.items() if value != self._inherited.get(n)}
        self.serve = words
        return True

    def _source(self, words: list[str], depth: int) -> None:
        path = Path(words[0] if words else "")
        is_a_toolchain = re.search("ascend|cann|nnal|bin/activate", str(path), re.IGNORECASE)
        if path.name in _TOOLCHAINS and (is_a_toolchain or not path.is_file()):
            self.notes.append(f"{path.name} is not read. Source it in this shell first.")
        elif (
            GAP.search(str(path)) or words[1:] or not path.is_file() or depth == _MOST_NESTED_FILES
        ):
            raise Unsupported("`source` with arguments, or of a file that is not to be found")
        elif self._text.count(path.name) > 1 and re.search(
            rf"(>|\b(cp|mv|ln|sed|tee)\b).*{re.escape(path.name)}", self._text
        ):
            raise Unsupported("`source` of a file that the script may write")
        else:
            self.read(read_text(path), str(path), depth + 1)
