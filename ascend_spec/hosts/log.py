"""The plugin's logger. Its name puts it under vLLM's handlers and log level."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from vllm.logger import init_logger

logger = init_logger("vllm.ascend_spec")


@contextmanager
def muted(logger_name: str, text: str) -> Iterator[None]:
    """Drop a message of the host's that the plugin makes untrue."""

    def keep(record: logging.LogRecord) -> bool:
        return text not in str(record.msg)

    source = logging.getLogger(logger_name)
    source.addFilter(keep)
    try:
        yield
    finally:
        source.removeFilter(keep)
