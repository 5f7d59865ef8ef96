"""Finds `vllm serve` among a command's words, and tells its flags apart without importing vLLM."""

import re
from collections.abc import Sequence
from typing import NamedTuple

OF_SPECULATION = re.compile(r"speculative-config|spec-(method|model|tokens)")
_FORMS = (
    "vllm serve",
    "python -m vllm.entrypoints.openai.api_server",
    "python -m vllm.entrypoints.cli.main serve",
)
_LONG_NAMES = {
    "-sc": "speculative-config",
    "-dp": "data-parallel-size",
    "-n": "nnodes",
    "-r": "node-rank",
    "-dpn": "data-parallel-rank",
    "-dpl": "data-parallel-size-local",
    "-dpr": "data-parallel-start-rank",
    "-dpa": "data-parallel-address",
    "-dpp": "data-parallel-rpc-port",
    "-dpb": "data-parallel-backend",
    "-dph": "data-parallel-hybrid-lb",
    "-dpe": "data-parallel-external-lb",
    "-asc": "api-server-count",
}


class Flag(NamedTuple):
    name: str  # The long one, with dashes and without any dotted key. The model's is empty.
    words: list[str]  # As they were given, with the values.

    @property
    def values(self) -> list[str]:
        if not self.name:
            return self.words
        _, equals, joined = self.words[0].partition("=")
        return [joined, *self.words[1:]] if equals else self.words[1:]


def find_serve(words: Sequence[str]) -> tuple[int, int] | None:
    """Returns where `vllm serve`, or Python with its module, starts and ends among the words."""
    for place in range(len(words)):
        program, *rest = words[place : place + 4]
        start = " ".join([re.sub(r"(?<=python)[\d.]*", "", program.rpartition("/")[2]), *rest, ""])
        if found := next((form for form in _FORMS if start.startswith(f"{form} ")), None):
            return place, place + len(found.split())
    return None


def flags_in(arguments: Sequence[str]) -> list[Flag]:
    """Groups the words after `vllm serve`. The first group has those before any flag."""
    flags = [Flag("", [])]
    for word in arguments:
        if found := re.match(r"--?[A-Za-z][\w-]*", word):
            name = _LONG_NAMES.get(found[0], found[0].lstrip("-").replace("_", "-"))
            flags.append(Flag(name, []))
        flags[-1].words.append(word)
    return flags
