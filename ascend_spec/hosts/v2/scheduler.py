"""Resolves the name that the config gives to the extended scheduler."""

from typing import Any

from ascend_spec.hosts.patching import resolve_extension
from ascend_spec.hosts.resuming import SeedKeepingScheduler
from ascend_spec.hosts.scheduler import FaultScheduler
from ascend_spec.hosts.v2.door import V2Door


class SpecScheduler(FaultScheduler, SeedKeepingScheduler):
    DOOR = V2Door


def __getattr__(name: str) -> Any:
    return resolve_extension(name, SpecScheduler)
