"""Splits a script into commands, and works out their words as bash does, or refuses.

What only running the script could tell stays in a word as a gap, which has a name.
"""

import glob
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

# A gap's marks are characters that Unicode leaves unassigned.
GAP = re.compile("\ue000(.*?)\ue001", re.DOTALL)
ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL | re.ASCII)
BLANK = r"<\w[\w.-]*>"  # Tutorials write <MODEL_PATH>.
_OF_BASH = re.compile(  # It sets these by itself.
    r"0|_|BASH\w*|(HOST|OS|MACH)(NAME|TYPE)|E?UID|PPID|GROUPS|S?RANDOM|(EPOCH)?SECONDS|EPOCHREALTIME"
    r"|LINENO|PWD|SHELL(OPTS)?|SHLVL|IFS|OPT(IND|ERR)|PIPESTATUS|PS4|TERM|DIRSTACK|HISTCMD"
)

_IN_PARENTHESES = r"""(?:[^()'"`\\]|'[^']*'|"[^"`\\()]*")*+"""
_EXPANSION = (
    r"\$(?:[A-Za-z_]\w*|[\d@$]|\{(?:\w+|@)\}|\{\w+:-[\w./:,@=+ -]*\})"
    rf"|\$\((?!\(){_IN_PARENTHESES}\)|`[^`\\]*`"
)
_IN_QUOTES = rf'{_EXPANSION}|\\.|[^"$`\\]+|\$(?=["\s])'
_PART = rf"""'[^']*'|"(?:{_IN_QUOTES})*+"|{_EXPANSION}|\\.|{BLANK}|[^ \t\n'"$`\\;&|<>()]+"""
_TOKEN = re.compile(
    rf"(?P<blank>[ \t]+|\\\n|#[^\n]*)|(?P<redirect>\d*(?!{BLANK})(?:>>|>&|&>>?|>|<(?![<(])))"
    rf"|(?P<end>&&|\|(?!\|)|[\n;&])|(?P<word>(?:{_PART})++)",
    re.DOTALL | re.ASCII,
)


class Unsupported(Exception):
    """Names a part of a script that is outside the subset."""


class Command(NamedTuple):
    line: int
    words: list[str]  # As they are written, without redirections.
    end: str  # The operator after them.


def gap(name: str) -> str:
    return "\ue000" + re.sub(r"\s", "\xa0", name) + "\ue001"


def commands_in(text: str) -> Iterator[Command]:
    """Yields them in order. At a part that it cannot read, it yields that with the end "?"."""
    words, line, first_line, place, is_a_target = list[str](), 1, 1, 0, False
    while place < len(text):
        if not (token := _TOKEN.match(text, place)):
            yield Command(line, [*words[:1], text[place:].partition("\n")[0]], "?")
            return
        if token["word"] and not is_a_target:
            words, first_line = [*words, token[0]], first_line if words else line
        elif token["end"] and words:
            yield Command(first_line, words, token[0])
            words = []
        is_a_target = bool(token["redirect"] or (is_a_target and token["blank"]))
        line, place = line + token[0].count("\n"), token.end()


class Words:
    def __init__(self, variables: Mapping[str, str], arguments: Sequence[str], folder: str) -> None:
        self._variables, self._arguments, self._folder = variables, arguments, folder

    def of(self, word: str) -> list[str]:
        """Returns the arguments that one word becomes."""
        if word in ('"$@"', '"${@}"'):
            return list(self._arguments)
        pieces = list(self._pieces(word, is_assigned=bool(ASSIGNMENT.fullmatch(word))))
        _refuse_braces(pieces)
        # Each is a word, and its pattern for file names. None is no word yet.
        found: list[tuple[str, str] | None] = [None]
        for text, kind in pieces:
            for place, part in enumerate(re.split("[ \t\n]", text) if kind == "split" else [text]):
                found += [None] if place else []
                if part or kind == "quoted":
                    before, pattern = found[-1] or ("", "")
                    found[-1] = (
                        before + part,
                        pattern + (glob.escape(part) if kind == "quoted" else part),
                    )
        for text, pattern in filter(None, found):
            if pattern != glob.escape(text) and next(glob.iglob(pattern), None):
                raise Unsupported("a pattern that matches a file")
        return [text for text, _ in filter(None, found)]

    def value(self, word: str, expands_braces: bool) -> str:
        """Returns the value that follows the `=` of an assignment."""
        pieces = list(self._pieces(word, is_assigned=True))
        if expands_braces:
            _refuse_braces(pieces)
        return "".join(text for text, _ in pieces)

    def _pieces(self, word: str, is_assigned: bool) -> Iterator[tuple[str, str]]:
        """Yields the word's text, with whether it was quoted, is bare, or is to be split."""
        if re.match("~(/|$)", word):
            yield self._expanded("$HOME"), "quoted"
            word = word[1:]
        for place, part in enumerate(re.findall(_PART, word, re.DOTALL | re.ASCII)):
            if part[0] == "'":
                yield part[1:-1], "quoted"
            elif part[0] == '"':
                inner = re.findall(_IN_QUOTES, part[1:], re.DOTALL | re.ASCII)
                yield "".join(map(self._in_quotes, inner)), "quoted"
            elif part[0] == "\\":
                yield part[1].strip("\n"), "bare" if part[1] == "\n" else "quoted"
            elif part[0] in "$`":
                yield self._expanded(part), "split"
            elif (part[0] == "~" and not place) or (is_assigned and re.search("[=:]~", part)):
                raise Unsupported("a ~ that is not a word's first folder")
            else:
                yield gap(part) if part[0] == "<" else part, "bare"

    def _in_quotes(self, part: str) -> str:
        if part[0] == "\\":
            return part[1].strip("\n") if part[1] in '"$`\\\n' else part
        if part in ("$@", "${@}"):
            raise Unsupported("$@ within other text")
        return self._expanded(part) if part[0] in "$`" and part[1:] else part

    def _expanded(self, expansion: str) -> str:
        if expansion in ('$(dirname "$0")', "$(dirname $0)"):
            return self._folder
        if expansion.startswith(("$(", "`")):
            return gap(f"$({' '.join(expansion.strip('$(`)').split()[:1])} ...)")
        name, has_default, default = expansion[1:].strip("{}").partition(":-")
        if _OF_BASH.fullmatch(name) and name not in self._variables:
            return gap(f"${name}")
        positional = {str(place): word for place, word in enumerate(self._arguments, start=1)}
        value = (positional | {"@": " ".join(self._arguments)}).get(name, self._variables.get(name))
        if has_default and not value:
            return default
        if has_default and GAP.search(value or ""):
            return gap(f"${name}")
        return gap(f"${name}") if value is None else value


def _refuse_braces(pieces: list[tuple[str, str]]) -> None:
    bare = "".join(text if kind == "bare" else "x" for text, kind in pieces)
    if re.search(r"\{.*(,|\.\.).*\}", bare):
        raise Unsupported("braces that bash expands")
