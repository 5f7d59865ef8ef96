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
    if series in ADAPTERS and _series(vllm) == series:
        return ADAPTERS[series]
    found = f"found vllm-ascend {ascend or '(none)'} with vLLM {vllm or '(none)'}"
    if _is_between_tags(ascend) or _is_between_tags(vllm):
        newest = "{}.{}.0".format(*max(ADAPTERS))
        example = Version(vllm).base_version if vllm and _series(vllm) in ADAPTERS else newest
        raise CannotServe(
            f"{found}, and a build from a branch does not name its release. Set VLLM_VERSION to "
            f"the vLLM that it is for, as in VLLM_VERSION={example}"
        )
    supported = ", ".join(f"{major}.{minor}" for major, minor in ADAPTERS)
    raise CannotServe(
        f"{found}, but both must be of one of the series {supported}. Install such a pair"
    )


def development_builds() -> list[str]:
    """Names those of the host's two packages that were built between releases."""
    releases = {name: installed(name) for name in ("vllm-ascend", "vllm")}
    return [f"{name} {release}" for name, release in releases.items() if _is_between_tags(release)]


@cache
def host_series() -> tuple[int, int]:
    """Returns that of vllm-ascend. A build from a branch has the faults of its vLLM's series."""
    ascend, vllm = _releases()
    is_unnamed = _is_between_tags(ascend) and _series(ascend) not in ADAPTERS
    return _series(vllm if is_unnamed else ascend)


def _releases() -> tuple[str | None, str | None]:
    """Returns those of vllm-ascend and vLLM. A build between tags names an old one by itself."""
    ascend, stated = installed("vllm-ascend"), os.environ.get("VLLM_VERSION")
    return stated if stated and _is_between_tags(ascend) else ascend, stated or installed("vllm")


def _is_between_tags(release: str | None) -> bool:
    return ".dev" in (release or "")


def _series(release: str | None) -> tuple[int, int]:
    try:
        parsed = Version(release or "0")
    except InvalidVersion:
        return 0, 0
    return parsed.major, parsed.minor
