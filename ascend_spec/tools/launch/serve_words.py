"""Finds `vllm serve` among a command's words, and tells its flags apart without importing vLLM."""

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

OF_SPECULATION = re.compile(r"speculative-config|spec-(method|model|tokens)")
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


def find_serve(words: Sequence[str]) -> int | None:
    """Returns where `vllm serve` stands among a command's words."""
    pairs = enumerate(itertools.pairwise(words))
    return next((i for i, (a, b) in pairs if (a.rpartition("/")[2], b) == ("vllm", "serve")), None)


def flags_in(arguments: Sequence[str]) -> list[Flag]:
    """Groups the words after `vllm serve`. The first group has those before any flag."""
    flags = [Flag("", [])]
    for word in arguments:
        if found := re.match(r"--?[A-Za-z][\w-]*", word):
            name = _LONG_NAMES.get(found[0], found[0].lstrip("-").replace("_", "-"))
            flags.append(Flag(name, []))
        flags[-1].words.append(word)
    return flags
