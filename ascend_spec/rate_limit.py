"""Keeps a flood of one kind of message out of the log."""

import time
from collections import deque
from collections.abc import Callable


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
