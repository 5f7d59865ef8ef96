"""Shows only values that are known to be harmless, so that a report can be pasted in public."""

import json
import os
import re
import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from ascend_spec.tools import ToolError, one_line
from ascend_spec.tools.launch.serve_command import ServeCommand

HIDDEN = "<hidden>"
# By a flag's or a key's name: those that choose among fixed words, those that are sizes, and those
# of a model.
_CHOICE = re.compile(
    r"(.*_)?(method|mode|dtype|quantization|backend|parser|format|policy|role|connector|level)"
    r"|verification|drafter_sp|on_nan|draft_len_schedule|runner"
)
_SIZE = re.compile(
    r"(.*_)?(sizes?|len|length|num|max|min|count|tokens|seqs|utilization|bytes|gb|drafts|rank)(_.*)?"
    r"|seed|nnodes|(.*_)?port|[tpd]p"
)
_MODEL = re.compile("|model|tokenizer")
_SECRET = re.compile(r"(.*_)?(\w*key|token|secret|pass|passw\w*|pwd|pin|[as]k|cred\w*|auth\w*)")


def shown_model(name: str) -> str:
    """Returns a hub's name or a local path as it is, and hides an address."""
    is_plain = re.fullmatch(r"(\.{0,2}/)?([\w.-]+/)*[\w.-]+/?", name)
    return name if is_plain or os.path.isdir(name) else HIDDEN


def flag_name(word: str) -> str:
    """Returns a word of a command that nothing has parsed, less any value."""
    return word.partition("=")[0] if word.startswith("-") else HIDDEN


class Secrets:
    """Notes each value that it hides, so that it can also take it out of a message."""

    def __init__(self, command: ServeCommand | None = None) -> None:
        self._hidden = {
            value for name, value in os.environ.items() if _SECRET.fullmatch(name.lower())
        }
        self.command = ""
        if command is not None:
            self._hidden.update(value for value in command.variables.values() if len(value) > 5)
            words = [
                word for flag in command.flags for word in self._words_of(*flag[:2], flag.values)
            ]
            variables = (f"{name}=..." for name in command.variables)
            self.command = " ".join([*variables, "vllm serve", shlex.join(words)])

    def shown(self, value: Any, name: str) -> Any:
        """Returns a flag's or a key's value, with all that is not known to be harmless hidden."""
        name = name.lower().replace("-", "_")
        if isinstance(value, Mapping):  # A schedule's keys are sizes.
            return {k: self.shown(v, name if str(k).isdigit() else k) for k, v in value.items()}
        if isinstance(value, list):
            return [self.shown(item, name) for item in value]
        if value is None or isinstance(value, bool) or self._is_harmless(str(value), name):
            return value
        self._hidden.add(str(value))
        return HIDDEN

    def hide(self, text: str) -> str:
        """Returns a message of another program's, which may quote the command."""
        for value in sorted((each for each in self._hidden if each[2:]), key=len, reverse=True):
            text = re.sub(rf"(?<![A-Za-z\d]){re.escape(value)}(?![A-Za-z\d])", HIDDEN, text)
        return re.sub(r"(?<=://)\S*@|(?<=\?)\w+=\S+", HIDDEN, text)

    @contextmanager
    def hiding_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if (text := self.hide(said := one_line(error))) == said:
                raise
            raise ToolError(text) from None

    def _is_harmless(self, text: str, name: str) -> bool:
        if text in self._hidden or _SECRET.fullmatch(name):
            return False
        if re.fullmatch(r"-?[\d.]+[kKmMgG]?", text):
            return bool(_SIZE.fullmatch(name)) or len(text) < 4
        if _MODEL.fullmatch(name):
            return shown_model(text) == text
        return bool(_CHOICE.fullmatch(name) and re.fullmatch(r"[\w-]{1,32}", text))

    def _words_of(self, name: str, words: list[str], values: list[str]) -> Iterator[str]:
        if re.match(r"-[^-.=]{5}", words[0] if name else ""):  # No short flag is so long.
            yield self.shown(words[0], "key")
        elif name:
            yield (flag := words[0].partition("=")[0])
            name = flag.rpartition(".")[2] if "." in flag else name
        for value in values:
            parsed: Any = value
            with suppress(ValueError, RecursionError):
                parsed = json.loads(value) if value.lstrip().startswith(("{", "[")) else value
            shown = self.shown(parsed, name)
            yield shown if isinstance(shown, str) else json.dumps(shown)
