"""Reads a `vllm serve` command from words or a launch script, for all tools that take one."""

import io
import os
import re
from collections.abc import Callable, Sequence
from contextlib import redirect_stderr
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ascend_spec.tools import ToolError
from ascend_spec.tools.files import read_text
from ascend_spec.tools.launch.script import Script
from ascend_spec.tools.launch.serve_words import Flag, find_serve, flags_in
from ascend_spec.tools.launch.shell_words import ASSIGNMENT, GAP

# Where a server listens, what it is called and which rank it is. No verdict rests on these.
_PLACE = re.compile(
    r"host|port|master-(addr|port)|node-rank|data-parallel-(address|rpc-port|rank|start-rank)"
    r"|served-model-name|api-key|hf-token|download-dir|ssl-.*|profiler-config"
    r"|allowed-local-media-path"
)


@dataclass(frozen=True)
class ServeCommand:
    variables: dict[str, str]
    arguments: list[str]  # After `vllm serve`.
    unset: Sequence[str] = ()  # Variables that the script takes out of the environment.
    notes: list[str] = field(default_factory=list)

    @classmethod
    def parse(cls, given: Sequence[str]) -> "ServeCommand":
        """Takes a shell's words, a script's text as one word, or a script's file and arguments."""
        words = list(given[1:] if given[0] == "--" else given)
        variables: dict[str, str] = {}
        while words[1:] and (words[0] in ("export", "env") or ASSIGNMENT.fullmatch(words[0])):
            variables |= _assigned([words.pop(0)])
        if find_serve(words):
            return cls._of(words, variables)
        return cls._from_script(words[words[:1] in (["bash"], ["sh"]) :], variables)._without_gaps()

    @classmethod
    def _of(cls, words: list[str], variables: dict[str, str]) -> "ServeCommand":
        start, end = find_serve(words) or (0, 0)
        model, *flags = flags_in(words[end:])
        named = [value for flag in flags if flag.name == "model" for value in flag.values]
        rest = [word for flag in flags if flag.name != "model" for word in flag.words]
        return cls(variables | _assigned(words[:start]), [*(model.words or named), *rest])

    @classmethod
    def _from_script(cls, words: list[str], variables: dict[str, str]) -> "ServeCommand":
        if len(words) == 1 and re.search(r"vllm(\s+serve|\.entrypoints)", words[0]):
            name, text = "the command", words[0]
        elif words and (words[0] == "-" or os.path.exists(words[0])):
            name, text = words[0], read_text(Path(words[0]))
        else:
            raise ToolError(
                "the command must start with `vllm serve`, after any VARIABLE=value, or name a "
                f"launch script. There is no file {(words or [''])[0].partition(' ')[0]!r:.80}."
            )
        script = Script({**os.environ, **variables}, words[1:], Path(name).parent)
        script.read(text, name)
        if not script.serve:
            raise ToolError(f"{name} has no `vllm serve` command.")
        known = {name: value for name, value in script.changed.items() if value is not None}
        unset, notes = sorted(script.changed.keys() - known.keys()), [*dict.fromkeys(script.notes)]
        given = {name: value for name, value in variables.items() if name not in unset}
        return replace(cls._of(script.serve, given | known), unset=unset, notes=notes)

    def _without_gaps(self) -> "ServeCommand":
        """Leaves out what is unknown, and raises if a verdict would rest on that."""
        unsure = [flag for flag in self.flags if GAP.search("".join(flag.words))]
        places = [flag for flag in unsure if _PLACE.fullmatch(flag.name) and not flag.values[1:]]
        words = "".join(word for flag in unsure if flag not in places for word in flag.words)
        if needed := dict.fromkeys(name.replace("\xa0", " ") for name in GAP.findall(words)):
            raise ToolError(
                f"the command needs {', '.join(needed)}, whose value is not known. Fill it in, or "
                "put NAME=value before the script's name, and its arguments after it."
            )
        variables = {name: value for name, value in self.variables.items() if not GAP.search(value)}
        left_out = [
            *(f"--{flag.name}" for flag in places),
            *sorted(self.variables.keys() - variables),
        ]
        notes = (
            [f"These are not known, and are left out: {', '.join(left_out)}."] if left_out else []
        )
        arguments = [word for flag in self.flags if flag not in places for word in flag.words]
        return replace(self, variables=variables, arguments=arguments, notes=self.notes + notes)

    @property
    def flags(self) -> list[Flag]:
        return flags_in(self.arguments)

    def without(self, is_left_out: Callable[[str], object]) -> "ServeCommand":
        """Returns it less the flags with such names."""
        kept = (flag for flag in self.flags if not (flag.name and is_left_out(flag.name)))
        return replace(self, arguments=[word for flag in kept for word in flag.words])

    def with_its_config_file(self) -> "ServeCommand":
        """Returns it with the settings of any `--config` file as flags, before its own."""
        files = [name for flag in self.flags if flag.name == "config" for name in flag.values]
        if not files:
            return self
        from vllm.utils.argparse_utils import FlexibleArgumentParser

        model, *rest = self.without(lambda name: name == "config").flags
        stated = FlexibleArgumentParser().load_config_file(files[0])
        words = [*model.words, *stated, *(word for flag in rest for word in flag.words)]
        return replace(self, arguments=words)

    def enter_its_environment(self) -> None:
        os.environ.update(self.variables)
        for name in self.unset:
            os.environ.pop(name, None)

    def engine_args(self) -> Any:
        from vllm import AsyncEngineArgs
        from vllm.entrypoints.cli.serve import ServeSubcommand
        from vllm.utils.argparse_utils import FlexibleArgumentParser

        parser, complaint = FlexibleArgumentParser(), io.StringIO()
        ServeSubcommand().subparser_init(parser.add_subparsers(dest="subparser"))
        try:
            with redirect_stderr(complaint):
                parsed = parser.parse_args(["serve", *self.arguments])
        except SystemExit as error:
            reason = complaint.getvalue().rpartition("error: ")[2].strip()
            raise ToolError(f"vllm serve refuses the command: {reason}") from error
        except RecursionError as error:
            raise ToolError("the command has JSON that is nested too deeply.") from error
        parsed.model = parsed.model_tag or parsed.model
        drafter = (parsed.speculative_config or {}).get("model")
        for name in map(str, (parsed.model, drafter)):
            if name.startswith(("/", "./", "../", "~")) and not os.path.exists(name):
                raise ToolError(f"there is no folder {name}.")
        return AsyncEngineArgs.from_cli_args(parsed)


def _assigned(words: Sequence[str]) -> dict[str, str]:
    return {found[1]: found[2] for found in map(ASSIGNMENT.fullmatch, words) if found}
