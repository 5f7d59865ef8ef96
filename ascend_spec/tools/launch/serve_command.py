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
from ascend_spec.tools.launch.gaps import GAP, is_a_placeholder, spelled_out
from ascend_spec.tools.launch.serve_words import Flag, find_serve, flags_in

# Where a server listens, what it is called and which rank it is. No verdict rests on these.
_PLACE = re.compile(
    r"host|(.*-)?port|.*-addr(ess)?|.*-rank|served-model-name|api-key|hf-token|.*-dir|ssl-.*"
    r"|profiler-config|allowed-local-media-path"
)
_ASSIGNMENT = re.compile(r"(\w+)=(.*)", re.DOTALL)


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
        while words[1:] and (words[0] in ("export", "env") or _ASSIGNMENT.fullmatch(words[0])):
            variables |= _assigned([words.pop(0)])
        if (place := find_serve(words)) is not None:
            return cls(variables | _assigned(words[:place]), words[place + 2 :])
        command = cls._from_script(words[words[:1] in (["bash"], ["sh"]) :], variables)
        return command._without_gaps()

    @classmethod
    def _from_script(cls, words: list[str], variables: dict[str, str]) -> "ServeCommand":
        from ascend_spec.tools.launch.script import Script  # Only this needs the shell's grammar.

        script, name = Script({**os.environ, **variables}, words[1:]), "the command"
        if len(words) == 1 and re.search(r"vllm\s+serve", words[0]):
            script.read(words[0], name, Path())
        elif words and (words[0] == "-" or os.path.exists(words[0])):
            script.read(read_text(Path(name := words[0]))[0], name, Path(name).parent)
        else:
            raise ToolError(
                "the command must start with `vllm serve`, after any VARIABLE=value, or name a "
                f"launch script. There is no file {(words or [''])[0]!r:.80}."
            )
        if not script.serves:
            raise ToolError(f"{name} has no `vllm serve` command.")
        changed, found = script.serves[0]
        place = find_serve(found) or 0
        known = {name: value for name, value in changed.items() if value is not None}
        notes = list(dict.fromkeys(script.notes))
        if script.serves[1:]:
            notes.append(f"{name} starts {len(script.serves)} servers. This is about the first.")
        unset = sorted(changed.keys() - known.keys())
        return cls(variables | known | _assigned(found[:place]), found[place + 2 :], unset, notes)

    def _without_gaps(self) -> "ServeCommand":
        """Leaves out what is unknown, and raises if a verdict would rest on that."""
        flags, needed = list[Flag](), list[str]()
        for flag in self.flags:
            gaps = [found[0] for word in flag.words for found in GAP.finditer(word)]
            if flag.name == "kv-transfer-config":  # Ports, ids, and sizes that other flags repeat.
                flags.append(Flag(flag.name, [GAP.sub("1", word) for word in flag.words]))
            elif not gaps:
                flags.append(flag)
            elif not _PLACE.fullmatch(flag.name):
                needed += gaps
        if needed:
            names = ", ".join(dict.fromkeys(map(spelled_out, needed)))
            fill = "Fill in the script" if any(map(is_a_placeholder, needed)) else "Set it"
            raise ToolError(
                f"the command needs {names}, whose value is not known. {fill}, or put NAME=value "
                "before the script's name, and its arguments after it."
            )
        variables = {name: value for name, value in self.variables.items() if not GAP.search(value)}
        notes = self.notes
        if unknown := sorted(self.variables.keys() - variables.keys()):
            notes = [
                *notes,
                f"These variables are not known, and left as they are: {', '.join(unknown)}.",
            ]
        arguments = [word for flag in flags for word in flag.words]
        return replace(self, variables=variables, arguments=arguments, notes=notes)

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
    return {found[1]: found[2] for found in map(_ASSIGNMENT.fullmatch, words) if found}
