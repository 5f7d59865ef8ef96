"""Resolves the name that the config gives to the extended worker."""

from typing import Any

from ascend_spec.hosts.patching import resolve_extension
from ascend_spec.hosts.worker import SpecWorker


def __getattr__(name: str) -> Any:
    return resolve_extension(name, SpecWorker)
