"""Parses the plugin's options: `--additional-config '{"ascend_spec": {...}}'`."""

import difflib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, get_args, get_type_hints

from ascend_spec.policy.schedule import AUTO, DraftLenSchedule

KEY = "ascend_spec"
OFF_SWITCH = "ASCEND_SPEC"


class ConfigError(ValueError):
    """Signals that the plugin cannot run as configured, naming the cause and the way out."""

    def __init__(self, message: str) -> None:
        prefix = "" if message.startswith(f"{KEY}: ") else f"{KEY}: "
        super().__init__(prefix + message)


class CannotServe(ConfigError):
    """Signals that the plugin does not fit this host, device or model.

    Without options, the plugin steps aside.
    """

    _WAY_OUT = f". Set {OFF_SWITCH}=0 to run the stock host."

    def __init__(self, cause: str) -> None:
        # Unpickling passes the whole message.
        self.cause = cause.removeprefix(f"{KEY}: ").removesuffix(self._WAY_OUT)
        super().__init__(self.cause + self._WAY_OUT)


@dataclass(frozen=True, kw_only=True)
class Options:
    verification: Literal["standard", "block", "coupled"] = "standard"
    drafter_sp: Literal["auto", "on", "off"] = "auto"
    backend: Literal["auto", "triton", "torch"] = "auto"
    on_nan: Literal["fail_request", "raise"] = "fail_request"
    draft_len_schedule: DraftLenSchedule | Literal["auto"] | None = None
    sharded_sampling: bool = False
    lookup_drafts: int | None = None  # None leaves lookup to the policy, and 0 switches it off.

    @classmethod
    def parse(cls, given: object) -> "Options":
        if not isinstance(given, Mapping):
            raise ConfigError(
                f'the "{KEY}" entry of --additional-config must be a JSON object such as '
                f'{{"on_nan": "raise"}}, got {given!r}.'
            )
        choices = {name: get_args(hint) for name, hint in get_type_hints(cls).items()}
        parsed = dict(given)
        for name, value in given.items():
            if name not in choices:
                close = difflib.get_close_matches(str(name), choices, n=1)
                guess = f" Did you mean {close[0]!r}?" if close else ""
                raise ConfigError(
                    f"unknown option {name!r}.{guess} The options are {', '.join(choices)}."
                )
            if name == "draft_len_schedule":
                try:
                    parsed[name] = value if value == AUTO else DraftLenSchedule.parse(value)
                except ValueError as error:
                    raise ConfigError(f"option {name} {error}.") from error
            elif name == "sharded_sampling":
                if not isinstance(value, bool):
                    raise ConfigError(f"option {name} must be true or false, got {value!r}.")
            elif name == "lookup_drafts":
                if type(value) is not int or value < 0:
                    raise ConfigError(
                        f"option {name} must be a whole number from 0 up, got {value!r}."
                    )
            elif value not in choices[name]:
                allowed = ", ".join(f'"{choice}"' for choice in choices[name])
                raise ConfigError(f"option {name} must be one of {allowed}, got {value!r}.")
        return cls(**parsed)


def switched_off() -> bool:
    value = os.environ.get(OFF_SWITCH, "").strip().lower()
    if value in ("0", "false", "no", "off"):
        return True
    if value in ("", "1", "true", "yes", "on"):
        return False
    raise ConfigError(f"{OFF_SWITCH} must be 0 (stock host) or 1, got {value!r}.")
