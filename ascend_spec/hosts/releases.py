"""Which releases of the host have an adapter."""

import os
from importlib.metadata import PackageNotFoundError, version

from packaging.version import InvalidVersion, Version

from ascend_spec.options import KEY, OFF_SWITCH, ConfigError

ADAPTERS = {**{(0, minor): "v1" for minor in range(23, 31)}, (0, 35): "v2"}
_WAY_OUT = f", or set {OFF_SWITCH}=0 to run the stock host."


class UnfitHost(ConfigError):
    """The installed host is not one that the plugin can extend."""

    @classmethod
    def because(cls, cause: str) -> "UnfitHost":
        """`cause` ends with a remedy."""
        return cls(cause + _WAY_OUT)

    @property
    def cause(self) -> str:
        return str(self).removeprefix(f"{KEY}: ").removesuffix(_WAY_OUT)


def installed(distribution: str) -> str | None:
    try:
        return version(distribution)
    except PackageNotFoundError:
        return None


def adapter_name() -> str:
    ascend, vllm = _releases()
    series = _series(ascend)
    if series not in ADAPTERS or _series(vllm) != series:
        supported = ", ".join(f"{major}.{minor}" for major, minor in ADAPTERS)
        raise UnfitHost.because(
            f"found vllm-ascend {ascend or '(none)'} with vLLM {vllm or '(none)'}, but both must "
            f"be of one of the series {supported}. Install such a pair, name a source build's "
            "release in VLLM_VERSION"
        )
    return ADAPTERS[series]


def host_series() -> tuple[int, int]:
    return _series(_releases()[0])


def _releases() -> tuple[str | None, str | None]:
    """Of vllm-ascend and vLLM. A build between tags names an old release, hence the variable."""
    ascend, stated = installed("vllm-ascend"), os.environ.get("VLLM_VERSION")
    return stated if stated and ascend and ".dev" in ascend else ascend, stated or installed("vllm")


def _series(release: str | None) -> tuple[int, int]:
    try:
        parsed = Version(release or "0")
    except InvalidVersion:
        return 0, 0
    return parsed.major, parsed.minor
