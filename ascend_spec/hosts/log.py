"""Holds the plugin's logger, whose name puts it under vLLM's handlers and log level."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from vllm.logger import init_logger

logger = init_logger("vllm.ascend_spec")


@contextmanager
def muted(logger_name: str, function: str) -> Iterator[None]:
    """Drops the warnings of one function of the host's, which the plugin makes untrue."""

    def keep(record: logging.LogRecord) -> bool:
        return (record.funcName, record.levelno) != (function, logging.WARNING)

    source = logging.getLogger(logger_name)
    source.addFilter(keep)
    try:
        yield
    finally:
        source.removeFilter(keep)
