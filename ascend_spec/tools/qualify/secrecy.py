"""Keeps secrets out of a report, so that it can be pasted in public."""

import re
import shlex
from collections.abc import Mapping
from typing import Any

from ascend_spec.tools.launch.serve_command import ServeCommand

_HIDDEN = "<hidden>"
# A name such as num_speculative_tokens or bos_token_id is about the model's tokens.
_SECRET_NAME = r"(?:key|token|secret|passw(?:or)?d|credentials?|auth\w*)"
_IN_JSON = re.compile(rf'"[\w-]*{_SECRET_NAME}"\s*:\s*"((?:[^"\\]|\\.)+)"', re.IGNORECASE)
_IN_A_URL = re.compile(r"(?<=://)[^/\s@]+(?=@)")
_SHORTEST = 6  # Hiding a shorter value would also hide parts of other words.


class Secrets:
    def __init__(self, command: ServeCommand | None, environment: Mapping[str, str]) -> None:
        variables = {**environment, **(command.variables if command else {})}
        values = {value for name, value in variables.items() if _is_secret(name)}
        for flag in command.flags if command else ():
            name = flag.words[0].partition("=")[0] if flag.name else ""
            values.update(flag.values if _is_secret(name) else ())
            values.update(value for word in flag.words for value in _IN_JSON.findall(word))
        self._values = sorted((v for v in values if len(v) >= _SHORTEST), key=len, reverse=True)

    def hide(self, text: str) -> str:
        for value in self._values:
            text = text.replace(value, _HIDDEN)
        return _IN_A_URL.sub(_HIDDEN, text)

    def hidden_in(self, report: Any) -> Any:
        """Returns a report's JSON form, with the secrets hidden in each of its texts."""
        if isinstance(report, dict):
            return {key: self.hidden_in(value) for key, value in report.items()}
        if isinstance(report, list):
            return list(map(self.hidden_in, report))
        return self.hide(report) if isinstance(report, str) else report

    def shown(self, command: ServeCommand) -> str:
        """Returns the command, with only the names of its variables."""
        words = command.without(_is_secret).arguments
        variables = (f"{name}=..." for name in command.variables)
        return " ".join([*variables, "vllm serve", shlex.join(map(self.hide, words))])


def _is_secret(name: str) -> bool:
    return bool(re.search(rf"{_SECRET_NAME}$", name, re.IGNORECASE))
