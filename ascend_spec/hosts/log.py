"""Holds the plugin's logger, whose name puts it under vLLM's handlers and log level."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterator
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


class RateLimit:
    """Logs a few messages a minute, and says how many it left out."""

    def __init__(self, log: Callable[..., None], per_minute: int) -> None:
        self._log, self._left_out = log, 0
        self._times: deque[float] = deque(maxlen=per_minute)

    def __call__(self, message: str) -> None:
        now = time.monotonic()
        if len(self._times) == self._times.maxlen and now - self._times[0] < 60:
            self._left_out += 1
            return
        self._times.append(now)
        note = f" {self._left_out} such messages were left out." if self._left_out else ""
        self._left_out = 0
        self._log("%s%s", message, note)
