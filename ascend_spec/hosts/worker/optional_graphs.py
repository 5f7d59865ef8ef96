"""Captures graphs that a server can do without. A device may have no streams left for them."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from vllm.config import VllmConfig
from vllm.distributed import get_tp_group
from vllm.platforms import current_platform

from ascend_spec.hosts.log import logger
from ascend_spec.hosts.patching import Stock
from ascend_spec.hosts.planning.common import ranks_draft_in_step
from ascend_spec.hosts.planning.plan import Plan
from ascend_spec.hosts.worker.device import end_failed_capture, first_among_ranks
from ascend_spec.options import KEY
from ascend_spec.trial.stages import describe


class _PeerFailed(Exception):
    pass


def try_capture(
    capture: Callable[[], None], runs: Sequence[tuple[Any, str]], config: VllmConfig, what: str
) -> bool:
    """Returns whether `capture` succeeded on every rank. If not, the caller drops its graphs.

    `runs` names the host's methods that run a model. Ranks agree before each call of these, or
    one would wait in a collective for a rank that has given up.
    """

    def first_failure(own: str | None) -> str | None:
        return first_among_ranks(own, all_replicas=ranks_draft_in_step(config))

    def if_no_rank_failed(run: Stock) -> Stock:
        def agreed(*args: Any, **kwargs: Any) -> Any:
            if failure := first_failure(None):
                raise _PeerFailed(failure)
            return run(*args, **kwargs)

        return agreed

    try:
        with ExitStack() as undo:
            for owner, name in runs:
                undo.callback(setattr, owner, name, run := getattr(owner, name))
                setattr(owner, name, if_no_rank_failed(run))
            capture()
    except _PeerFailed as error:
        failure: str | None = str(error)
    except Exception as error:  # A device can refuse in any way.
        end_failed_capture(current_platform.get_global_graph_pool())
        failure = first_failure(describe(error))
    else:
        failure = first_failure(None)
    if failure and (plan := Plan.of(config)):
        plan.falling_back("graphs").store_in(config)
    if failure and get_tp_group().is_first_rank:
        logger.warning(
            "%s: the device did not capture the graphs for %s, so those steps are slower (%s). "
            "Fewer cudagraph_capture_sizes would leave room for them.",
            *(KEY, what, failure),
        )
    return failure is None
