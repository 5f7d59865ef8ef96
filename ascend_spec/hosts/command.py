"""Whether the command names a `draft_sample_method`. vLLM's config holds "greedy" either way."""

import functools
from contextvars import ContextVar
from typing import Any

_IS_OPEN = ContextVar("the_kind_of_draft_is_open", default=False)


def leaves_the_kind_of_draft_open() -> bool:
    """While vLLM builds a config. One that was not built from arguments keeps its value."""
    return _IS_OPEN.get()


def watch(engine_args: Any) -> None:
    """`engine_args` is vLLM's class."""
    stock = engine_args.create_engine_config

    @functools.wraps(stock)
    def create_engine_config(self: Any, *args: Any, **kwargs: Any) -> Any:
        given = self.speculative_config or {}
        names = ("draft_sample_method", "draft-sample-method")
        before = _IS_OPEN.set(isinstance(given, dict) and given.keys().isdisjoint(names))
        try:
            return stock(self, *args, **kwargs)
        finally:
            _IS_OPEN.reset(before)

    setattr(engine_args, "create_engine_config", create_engine_config)  # noqa: B010
