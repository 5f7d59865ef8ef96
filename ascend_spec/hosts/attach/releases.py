"""Says which releases of the host the plugin serves, and which one is installed."""

import os
from dataclasses import dataclass
from functools import cache
from importlib.metadata import PackageNotFoundError, version

from packaging.version import InvalidVersion, Version

from ascend_spec.options import CannotServe

# The model runner of each series. A new release needs only a row here, unless it differs.
ADAPTERS = {**{(0, minor): "v1" for minor in range(23, 31)}, (0, 35): "v2"}


@dataclass(frozen=True)
class Releases:
    """Names the series from 0.`first` to 0.`last`, or to the newest, that have this `runner`."""

    first: int
    last: int | None = None
    runner: str | None = None

    def holds(self) -> bool:
        """Returns whether the installed host is one of these."""
        series = host_series()
        return (
            series in ADAPTERS
            and self.runner in (None, ADAPTERS[series])
            and series >= (0, self.first)
            and (self.last is None or series <= (0, self.last))
        )


def installed(distribution: str) -> str | None:
    try:
        return version(distribution)
    except PackageNotFoundError:
        return None


def adapter_name() -> str:
    """Returns "v1" or "v2", or raises if the installed pair of releases has no adapter."""
    ascend, vllm = _releases()
    series = _series(ascend)
    if series not in ADAPTERS or _series(vllm) != series:
        supported = ", ".join(f"{major}.{minor}" for major, minor in ADAPTERS)
        raise CannotServe(
            f"found vllm-ascend {ascend or '(none)'} with vLLM {vllm or '(none)'}, but both must "
            f"be of one of the series {supported}. Install such a pair, or name a source build's "
            "release in VLLM_VERSION"
        )
    return ADAPTERS[series]


@cache
def host_series() -> tuple[int, int]:
    return _series(_releases()[0])


def _releases() -> tuple[str | None, str | None]:
    """Returns those of vllm-ascend and vLLM. A build between tags names an old one by itself."""
    ascend, stated = installed("vllm-ascend"), os.environ.get("VLLM_VERSION")
    return stated if stated and ascend and ".dev" in ascend else ascend, stated or installed("vllm")


def _series(release: str | None) -> tuple[int, int]:
    try:
        parsed = Version(release or "0")
    except InvalidVersion:
        return 0, 0
    return parsed.major, parsed.minor
