"""Keeps a run within its time."""

import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager


class OutOfTime(BaseException):
    """Ends whatever is under way. Like Ctrl-C, it passes every handler of ordinary errors."""


@contextmanager
def until(deadline: float | None) -> Iterator[None]:
    """Raises `OutOfTime` in the block, once `time.monotonic()` reaches the deadline."""

    def interrupt(*args: object) -> None:
        raise OutOfTime

    before = signal.signal(signal.SIGALRM, interrupt)
    if deadline is not None:
        signal.setitimer(signal.ITIMER_REAL, max(deadline - time.monotonic(), 0.001))
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


def share_of(deadline: float, share: float) -> float:
    """Returns the moment at which this share of the time up to the deadline has passed."""
    now = time.monotonic()
    return now + share * (deadline - now)
