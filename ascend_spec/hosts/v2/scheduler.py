"""Resolves the name that the config gives to the extended scheduler."""

from typing import Any

from ascend_spec.hosts.patching import resolve_extension
from ascend_spec.hosts.scheduler import FaultScheduler


def __getattr__(name: str) -> Any:
    return resolve_extension(name, FaultScheduler)
