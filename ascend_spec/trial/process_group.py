"""Runs a command, and afterwards ends it with all its children."""

import os
import signal
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import IO, Any

_GRACE_SECONDS = 10


@contextmanager
def process_group(
    words: Sequence[str], log: IO[bytes], **options: Any
) -> Iterator[subprocess.Popen]:
    """Yields the process, which Ctrl-C does not reach. `options` are those of `Popen`."""
    process = subprocess.Popen(
        words, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True, **options
    )
    try:
        yield process
    finally:
        try:
            _signal_group(process, signal.SIGTERM)
            with suppress(subprocess.TimeoutExpired):
                process.wait(_GRACE_SECONDS)
        finally:  # Also after a second Ctrl-C. What runs next needs the device's memory.
            # A process that is stuck in the device's driver may outlive even this signal.
            deadline = time.monotonic() + _GRACE_SECONDS
            while _signal_group(process, signal.SIGKILL) and time.monotonic() < deadline:
                process.poll()
                time.sleep(0.05)


def _signal_group(process: subprocess.Popen, number: int) -> bool:
    """Returns whether any process of the group was still there."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, number)
        return True
    return False
