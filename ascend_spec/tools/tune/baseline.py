"""Times the same engine without speculation, in a process of its own."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence

from ascend_spec.options import OFF_SWITCH
from ascend_spec.tools.acceptance.report import Report
from ascend_spec.tools.tune.results import Results

_TOKENS = 32  # Without drafts a step's time does not depend on the text, so few will do.


def time_without_speculation(flags: Sequence[str], sizes: Sequence[int], results: Results) -> None:
    """Runs `ascend-spec acceptance` with these flags, and keeps its time for a token."""
    command = [sys.executable, "-m", "ascend_spec.tools.cli", "acceptance", "--json", *flags]
    command += ["--time-at", ",".join(map(str, sizes)), "--max-tokens", str(_TOKENS)]
    done = subprocess.run(
        command, env={**os.environ, OFF_SWITCH: "0"}, stdout=subprocess.PIPE, check=False
    )
    if done.returncode:
        results.notes.append("The engine did not run without speculation; the lines above say why.")
        return
    timings = Report.from_json(json.loads(done.stdout)).timings
    results.without_speculation = {
        timing.batch_size: timing.seconds_per_token for timing in timings
    }
