"""Reduces an operator's command to the one replica that `tune` measures."""

import re
from dataclasses import fields
from typing import Any

from ascend_spec.tools import ToolError
from ascend_spec.tools.launch.serve_command import ServeCommand
from ascend_spec.tools.launch.serve_words import OF_SPECULATION

_OF_THE_CLUSTER = re.compile(
    r"data-parallel-.*|api-server-count|headless|nnodes|node-rank|master-.*|kv-transfer-config"
)


def one_replica(command: ServeCommand, notes: list[str]) -> tuple[Any, ServeCommand]:
    """Returns its `EngineArgs`, and its engine's flags alone. Notes what it has left out."""
    command = command.with_its_config_file()
    engine_args = command.without(_OF_THE_CLUSTER.fullmatch).engine_args()
    if not engine_args.speculative_config:
        raise ToolError("tune needs a drafter. Add --speculative-config.")
    known = [entry.name.replace("_", "-") for entry in fields(engine_args)]

    def is_left_out(name: str) -> bool:
        is_short = len(name) <= 3  # As -tp. Only the engine's flags have such forms.
        is_known = is_short or name in known or name.removeprefix("no-") in known
        return bool(_OF_THE_CLUSTER.fullmatch(name)) or not is_known

    if left_out := [flag.name for flag in command.flags if flag.name and is_left_out(flag.name)]:
        names = ", ".join(f"--{name}" for name in dict.fromkeys(left_out))
        notes.append(f"One replica is measured, without a server, so these are left out: {names}.")
    return engine_args, command.without(is_left_out)


def flags_without_speculation(command: ServeCommand) -> list[str]:
    """Returns the flags, less the model, for an engine with no drafter and no option of ours."""
    flags = command.without(lambda name: OF_SPECULATION.fullmatch(name) or name == "model").flags
    return [word for flag in flags[1:] for word in flag.words]
