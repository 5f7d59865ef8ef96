"""Steps aside for the stock host where the plugin cannot serve."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from vllm.config import VllmConfig

from ascend_spec.hosts.log import logger
from ascend_spec.hosts.patches import essential_patch
from ascend_spec.hosts.patching import set_existing_attrs
from ascend_spec.hosts.planning.storage import OFF_BECAUSE, PLAN, has_options, recall, store
from ascend_spec.options import KEY, OFF_SWITCH, CannotServe, ConfigError


@contextmanager
def trying_to_serve() -> Iterator[None]:
    """Turns an unexpected error into `CannotServe`. Use it only before anything is attached."""
    try:
        yield
    except ConfigError:
        raise
    except Exception as error:  # A build that we have not seen can fail in any way.
        raise CannotServe(f"starting it raised {type(error).__name__}: {error}") from error


def step_aside(vllm_config: VllmConfig, error: CannotServe) -> None:
    """Marks the config as the stock host's for every process that follows, or stops the start.

    It stops if the operator set an option, which would then be ignored, or if this command needs a
    patch to be safe.
    """
    if has_options(vllm_config):
        raise error
    if patch := essential_patch(vllm_config, recall(vllm_config, PLAN)):
        raise ConfigError(
            f"{error.cause}. The stock host does not take over, because without the patch {patch} "
            f"this command gives wrong tokens or stops later. Set {OFF_SWITCH}=0 to run it anyway."
        ) from error
    store(vllm_config, OFF_BECAUSE, error.cause)
    if PLAN in (additional := vllm_config.additional_config or {}):  # The compile cache's key.
        changed = {k: v for k, v in additional.items() if k != PLAN}
        set_existing_attrs(vllm_config, additional_config=changed)


def warn_of_stepping_aside(cause: str, kept: Sequence[str] = ()) -> None:
    """Logs the one warning. The config's patches are `kept`, as a runner is built by them."""
    notes = "".join(f" Its config keeps the patch {name}." for name in kept)
    logger.warning("%s is off, and this is the stock host: %s.%s", KEY, cause, notes)
