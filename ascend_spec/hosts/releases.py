"""Which releases of the host have an adapter."""

from importlib.metadata import PackageNotFoundError, version

from packaging.version import InvalidVersion, Version

from ascend_spec.options import OFF_SWITCH, ConfigError

ADAPTERS = {(0, 23): "v1", (0, 35): "v2"}


def installed(distribution: str) -> str | None:
    try:
        return version(distribution)
    except PackageNotFoundError:
        return None


def adapter_name() -> str:
    ascend, vllm = installed("vllm-ascend"), installed("vllm")
    series = _series(ascend)
    if series not in ADAPTERS or _series(vllm) != series:
        supported = " or ".join(f"{major}.{minor}.x" for major, minor in ADAPTERS)
        raise ConfigError(
            f"found vllm-ascend {ascend or '(none)'} with vLLM {vllm or '(none)'}, but both must "
            f"be {supported}. Install such a pair, or set {OFF_SWITCH}=0 to run the stock host."
        )
    return ADAPTERS[series]


def takes_foreign_options() -> bool:
    """After 0.23 the host raises on an entry of `additional_config` that it does not know."""
    return _series(installed("vllm-ascend")) <= (0, 23)


def _series(release: str | None) -> tuple[int, int]:
    try:
        parsed = Version(release or "0")
    except InvalidVersion:
        return 0, 0
    return parsed.major, parsed.minor
